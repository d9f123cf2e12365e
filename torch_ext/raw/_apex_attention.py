"""The 16 entry points of Apex's fast_multihead_attn: four for softmax, and six block variants."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_ext._extension import bindings
from torch_ext._ops.common.arguments import check_optional_tensors

# Callers pass Python scalars and 0-dim tensors alike.
_Flag = bool | Tensor | None
_Count = int | Tensor
_Rate = float | Tensor | None


def _given(op: str, pad_mask: Tensor | None) -> Tensor | None:
    """Apex's callers pass `torch.tensor([])` for no mask."""
    check_optional_tensors(op, pad_mask=pad_mask)
    return None if pad_mask is None or pad_mask.shape == (0,) else pad_mask


def _mask(op: str, use_mask: _Flag, pad_mask: Tensor | None) -> Tensor | None:
    if use_mask and _given(op, pad_mask) is None:
        raise ValueError(f"{op}: with use_mask, pad_mask must be a mask, but is {pad_mask}")
    return pad_mask if use_mask else None


def mask_softmax_dropout_forward(
    use_mask: _Flag,
    is_training: _Flag,
    heads: _Count,
    input: Tensor,
    pad_mask: Tensor | None,
    p: _Rate,
) -> list[Tensor]:
    """Returns Pd, M, P."""
    op = "mask_softmax_dropout_forward"
    mask = _mask(op, use_mask, pad_mask)
    return bindings.softmax_forward(op, input, mask, False, heads, p or 0.0, bool(is_training))


def mask_softmax_dropout_backward(
    use_mask: _Flag,
    heads: _Count,
    dout: Tensor,
    P: Tensor,
    M: Tensor,
    pad_mask: Tensor | None,
    p: _Rate,
) -> Tensor:
    """Returns dinput. The mask shows in P, and is not needed again."""
    return bindings.softmax_backward("mask_softmax_dropout_backward", dout, P, M, heads, p or 0.0)


def additive_mask_softmax_dropout_forward(
    use_mask: _Flag,
    is_training: _Flag,
    heads: _Count,
    input: Tensor,
    pad_mask: Tensor | None,
    p: _Rate,
) -> list[Tensor]:
    """Returns Pd, M, P."""
    op = "additive_mask_softmax_dropout_forward"
    mask = _mask(op, use_mask, pad_mask)
    return bindings.softmax_forward(op, input, mask, True, heads, p or 0.0, bool(is_training))


def additive_mask_softmax_dropout_backward(
    use_mask: _Flag, heads: _Count, dout: Tensor, P: Tensor, M: Tensor, p: _Rate
) -> Tensor:
    """Returns dinput."""
    op = "additive_mask_softmax_dropout_backward"
    return bindings.softmax_backward(op, dout, P, M, heads, p or 0.0)


_EntryPoint = Callable[..., list[Tensor]]


def _entry_point(
    name: str, arguments: str, results: str, run: Callable[[dict[str, Any]], dict[str, Tensor]]
) -> _EntryPoint:
    """A function with these positional arguments, which `run` takes and answers by name."""
    names, returned = arguments.split(), results.split()

    def entry_point(*values: Any) -> list[Tensor]:
        if len(values) != len(names):
            raise TypeError(
                f"{name}: needs {len(names)} arguments, ({', '.join(names)}), but got {len(values)}"
            )
        found = run(dict(zip(names, values, strict=True)))
        return [found[result] for result in returned]

    entry_point.__name__ = entry_point.__qualname__ = name
    entry_point.__doc__ = f"Returns {', '.join(returned)}."
    parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in names]
    entry_point.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return entry_point


def _forward(name: str, tensors: str, results: str, is_additive: bool = False) -> _EntryPoint:
    def run(given: dict[str, Any]) -> dict[str, Tensor]:
        inputs = {tensor: given[tensor] for tensor in tensors.split()}
        inputs["pad_mask"] = _mask(name, given["use_mask"], given["pad_mask"])
        is_time_mask = bool(given["use_time_mask"]) and not is_additive
        return bindings.block_forward(
            name,
            inputs,
            is_time_mask,
            is_additive,
            given["heads"],
            given["p"] or 0.0,
            bool(given["is_training"]),
        )

    arguments = f"use_mask use_time_mask is_training heads {tensors} pad_mask p"
    return _entry_point(name, arguments, results, run)


def _backward(name: str, tensors: str, gradients_of: str) -> _EntryPoint:
    def run(given: dict[str, Any]) -> dict[str, Tensor]:
        heads, p = given.pop("heads"), given.pop("p")
        given["pad_mask"] = _given(name, given.get("pad_mask"))
        gradients = bindings.block_backward(name, given, "bqkv" in gradients_of, heads, p or 0.0)
        return {f"d{input}": gradient for input, gradient in gradients.items()}

    results = " ".join(f"d{input}" for input in gradients_of.split())
    return _entry_point(name, f"heads dout context Pd {tensors} p", results, run)


self_attn_forward = _forward("self_attn_forward", "x Wqkv Wo", "qkv P Pd M context out")
self_attn_backward = _backward("self_attn_backward", "P qkv x Wqkv Wo M", "x Wqkv Wo")

self_attn_bias_forward = _forward(
    "self_attn_bias_forward", "x Wqkv Wo bqkv bo", "qkv P Pd M context out"
)
self_attn_bias_backward = _backward(
    "self_attn_bias_backward", "P qkv x Wqkv Wo M", "x Wqkv Wo bqkv bo"
)

self_attn_bias_additive_mask_forward = _forward(
    "self_attn_bias_additive_mask_forward",
    "x Wqkv Wo bqkv bo",
    "qkv scores Pd M context out",
    is_additive=True,
)
self_attn_bias_additive_mask_backward = _backward(
    "self_attn_bias_additive_mask_backward", "scores pad_mask qkv x Wqkv Wo M", "x Wqkv Wo bqkv bo"
)

self_attn_norm_add_forward = _forward(
    "self_attn_norm_add_forward",
    "x gamma beta Wqkv Wo",
    "normed mean invvar qkv P Pd M context M2 out",
)
self_attn_norm_add_backward = _backward(
    "self_attn_norm_add_backward",
    "P qkv normed mean invvar x gamma beta Wqkv Wo M M2",
    "x gamma beta Wqkv Wo",
)

encdec_multihead_attn_forward = _forward(
    "encdec_multihead_attn_forward", "xq xkv Wq Wkv Wo", "q kv P Pd M context out"
)
encdec_multihead_attn_backward = _backward(
    "encdec_multihead_attn_backward", "P q kv xq xkv Wq Wkv Wo M", "xq xkv Wq Wkv Wo"
)

encdec_multihead_attn_norm_add_forward = _forward(
    "encdec_multihead_attn_norm_add_forward",
    "xq xkv gamma beta Wq Wkv Wo",
    "normed mean invvar q kv P Pd M context M2 out",
)
encdec_multihead_attn_norm_add_backward = _backward(
    "encdec_multihead_attn_norm_add_backward",
    "P q kv normed mean invvar xq xkv gamma beta Wq Wkv Wo M M2",
    "xq xkv gamma beta Wq Wkv Wo",
)
