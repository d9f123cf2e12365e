"""The 16 entry points of Apex's fast_multihead_attn: four for softmax, and six block variants."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_ext._extension import bindings
from torch_ext._ops.common.arguments import check_optional_tensors
from torch_ext.raw._apex_docstrings import backward_docstring, forward_docstring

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
    """Apex's softmax over the keys with a padding mask, and then dropout. It applies no scale.

    Args:
        use_mask (bool): Whether `pad_mask` applies.
        is_training (bool): False turns dropout off.
        heads (int): H, the number of heads.
        input (Tensor): The scores, `[B * H, Sq, Sk]`, in fp16, bf16, fp32 or fp64.
        pad_mask (Tensor or None): `[B, Sk]`, in bool or uint8: **non-zero hides**.
        p (float): The dropout rate, from 0 to 1.

    Returns:
        `[Pd, M, P]`, each with the shape of `input`. `P` is the softmax and `Pd` is
        `P * M / (1 - p)`, both of the type of `input`. The dropout mask `M` is uint8, with 1 for
        kept. Outside training, `Pd` equals `P`, and `M` is int8 and all ones.

    Example:
        >>> scores, padding = torch.randn(8, 10, 10), torch.arange(10) >= torch.tensor([[7], [10]])
        >>> forward = torch_ext.raw.mask_softmax_dropout_forward
        >>> Pd, M, P = forward(True, True, 4, scores, padding, 0.1)
        >>> torch.testing.assert_close(Pd, P * M / 0.9)
    """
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
    """The backward pass of `mask_softmax_dropout_forward`.

    Args:
        use_mask (bool): Ignored, as hidden keys are already zeros in `P`.
        heads (int): As given to forward.
        dout (Tensor): The gradient of `Pd`, with its shape and type.
        P (Tensor): As returned by forward.
        M (Tensor): As returned by forward. If it is int8, `p` is ignored.
        pad_mask (Tensor or None): Ignored.
        p (float): As given to forward, in training or not.

    Returns:
        The gradient of the scores, with the shape and type of `P`.

    Example:
        >>> from torch_ext.raw import mask_softmax_dropout_backward, mask_softmax_dropout_forward
        >>> scores, dout = torch.randn(2, 8, 10, 10)
        >>> Pd, M, P = mask_softmax_dropout_forward(False, True, 4, scores, None, 0.1)
        >>> mask_softmax_dropout_backward(False, 4, dout, P, M, None, 0.1).shape
        torch.Size([8, 10, 10])
    """
    return bindings.softmax_backward("mask_softmax_dropout_backward", dout, P, M, heads, p or 0.0)


def additive_mask_softmax_dropout_forward(
    use_mask: _Flag,
    is_training: _Flag,
    heads: _Count,
    input: Tensor,
    pad_mask: Tensor | None,
    p: _Rate,
) -> list[Tensor]:
    """`mask_softmax_dropout_forward` with a float mask, which is added to the scores.

    Args:
        use_mask (bool): Whether `pad_mask` applies.
        is_training (bool): False turns dropout off.
        heads (int): H, the number of heads.
        input (Tensor): The scores, `[B * H, Sq, Sk]`, in fp16, bf16, fp32 or fp64.
        pad_mask (Tensor or None): `[B, Sk]`, in fp32 or the type of `input`.
        p (float): The dropout rate, from 0 to 1.

    Returns:
        `[Pd, M, P]`, as from `mask_softmax_dropout_forward`.

    Example:
        >>> scores, bias = torch.zeros(1, 1, 3), torch.tensor([[0, 0, -torch.inf]])
        >>> forward = torch_ext.raw.additive_mask_softmax_dropout_forward
        >>> Pd, M, P = forward(True, True, 1, scores, bias, 0.1)
        >>> P.tolist()
        [[[0.5, 0.5, 0.0]]]
    """
    op = "additive_mask_softmax_dropout_forward"
    mask = _mask(op, use_mask, pad_mask)
    return bindings.softmax_forward(op, input, mask, True, heads, p or 0.0, bool(is_training))


def additive_mask_softmax_dropout_backward(
    use_mask: _Flag, heads: _Count, dout: Tensor, P: Tensor, M: Tensor, p: _Rate
) -> Tensor:
    """The backward pass of `additive_mask_softmax_dropout_forward`. The mask gets no gradient.

    Args:
        use_mask (bool): Ignored.
        heads (int): As given to forward.
        dout (Tensor): The gradient of `Pd`, with its shape and type.
        P (Tensor): As returned by forward.
        M (Tensor): As returned by forward. If it is int8, `p` is ignored.
        p (float): As given to forward, in training or not.

    Returns:
        The gradient of the scores, with the shape and type of `P`.

    Example:
        >>> from torch_ext import raw
        >>> scores, dout = torch.randn(2, 8, 10, 10)
        >>> bias = torch.randn(2, 10)
        >>> Pd, M, P = raw.additive_mask_softmax_dropout_forward(True, True, 4, scores, bias, 0.1)
        >>> raw.additive_mask_softmax_dropout_backward(True, 4, dout, P, M, 0.1).shape
        torch.Size([8, 10, 10])
    """
    op = "additive_mask_softmax_dropout_backward"
    return bindings.softmax_backward(op, dout, P, M, heads, p or 0.0)


_EntryPoint = Callable[..., list[Tensor]]


def _entry_point(
    name: str,
    arguments: str,
    results: str,
    run: Callable[[dict[str, Any]], dict[str, Tensor]],
    docstring: str,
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
    entry_point.__doc__ = docstring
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
    docstring = forward_docstring(name, arguments.split(), results.split())
    return _entry_point(name, arguments, results, run, docstring)


def _backward(name: str, tensors: str, gradients_of: str) -> _EntryPoint:
    def run(given: dict[str, Any]) -> dict[str, Tensor]:
        heads, p = given.pop("heads"), given.pop("p")
        given["pad_mask"] = _given(name, given.get("pad_mask"))
        gradients = bindings.block_backward(name, given, "bqkv" in gradients_of, heads, p or 0.0)
        return {f"d{input}": gradient for input, gradient in gradients.items()}

    results = " ".join(f"d{input}" for input in gradients_of.split())
    arguments = f"heads dout context Pd {tensors} p"
    docstring = backward_docstring(name, arguments.split(), gradients_of.split())
    return _entry_point(name, arguments, results, run, docstring)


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
