"""Between Apex's `state_dict` and that of torch.nn.MultiheadAttention.

Apex packs its rows head by head, `[heads, 3, head size]`, and PyTorch as `[3, heads, head size]`,
under the same name and shape. So either loads into the other without an error, and is wrong.
"""

from collections import OrderedDict
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

# Apex's three layouts: each tensor's name, and how many of Q, K and V it holds, in that order.
_Layout = dict[str, int]
_SELF: _Layout = {"in_proj_{}": 3}
_SEPARATE: _Layout = {"q_{}": 1, "k_{}": 1, "v_{}": 1}
_ENCDEC: _Layout = {"in_proj_{}_q": 1, "in_proj_{}_kv": 2}


def to_torch_state_dict(state: Mapping[str, Any], num_heads: int) -> dict[str, Any]:
    """Converts the weights of Apex's attention modules for `torch.nn.MultiheadAttention`.

    Args:
        state (mapping from str to Tensor): The `state_dict` of a `SelfMultiheadAttn` or an
            `EncdecMultiheadAttn`, or of a model that holds some. It is not modified.
        num_heads (int): The number of heads in every one of those modules.

    Returns:
        A new `state_dict`, with PyTorch's names and order of rows. Other entries are passed on. So
        are the norm's weights of `include_norm_add`, for which PyTorch's module has no place.

    Example:
        >>> block = torch_ext.nn.SelfMultiheadAttn(64, 4, bias=True)
        >>> state = torch_ext.integrations.apex.to_torch_state_dict(block.state_dict(), 4)
        >>> torch.nn.MultiheadAttention(64, 4).load_state_dict(state)
        <All keys matched successfully>
    """
    op, result = "to_torch_state_dict", _copy(state)
    prefixes = _prefixes(state, "out_proj_weight")
    if not prefixes:
        raise ValueError(f"{op}: state must hold Apex's attention, but has no out_proj_weight")
    for prefix in prefixes:
        layout = _layout_of(op, "state", state, prefix)
        _check_heads(op, state[f"{prefix}out_proj_weight"], num_heads, prefix)
        for kind in _kinds(state, f"{prefix}out_proj_"):
            result[f"{prefix}in_proj_{kind}"] = torch.cat(
                [
                    _swap(result.pop(prefix + name.format(kind)), num_heads, parts)
                    for name, parts in layout.items()
                ]
            )
            result[f"{prefix}out_proj.{kind}"] = result.pop(f"{prefix}out_proj_{kind}")
    return result


def from_torch_state_dict(
    state: Mapping[str, Any], num_heads: int, *, like: Module | None = None
) -> dict[str, Any]:
    """Converts the weights of `torch.nn.MultiheadAttention` for Apex's attention modules.

    Args:
        state (mapping from str to Tensor): The `state_dict` of a `MultiheadAttention`, or of a
            model that holds some. It is not modified. Apex has no `kdim`, `vdim` or `add_bias_kv`,
            so those raise an error.
        num_heads (int): The number of heads in every one of those modules.
        like (Module, optional): The model that will load the result. Each module then gets the
            layout that it has there: packed, separate or encoder-decoder. One that is PyTorch's
            there is left alone. None gives each the layout of a packed `SelfMultiheadAttn`.

    Returns:
        A new `state_dict`, with Apex's names and order of rows. Other entries are passed on.

    Example:
        >>> from torch_ext.integrations.apex import from_torch_state_dict
        >>> state = torch.nn.MultiheadAttention(64, 4).state_dict()
        >>> block = torch_ext.nn.EncdecMultiheadAttn(64, 4, bias=True)
        >>> block.load_state_dict(from_torch_state_dict(state, 4, like=block))
        <All keys matched successfully>
    """
    op, result = "from_torch_state_dict", _copy(state)
    targets = None if like is None else like.state_dict()
    prefixes = [
        prefix
        for prefix in _prefixes(state, "out_proj.weight")
        if f"{prefix}in_proj_weight" in state or f"{prefix}q_proj_weight" in state
        if targets is None or f"{prefix}out_proj_weight" in targets
    ]
    if not prefixes:
        where = "" if like is None else " under a name that is Apex's attention in like"
        raise ValueError(f"{op}: state must hold a MultiheadAttention{where}, but has none")
    for prefix in prefixes:
        for name, option in (("q_proj_weight", "kdim or vdim"), ("bias_k", "add_bias_kv")):
            if prefix + name in state:
                raise ValueError(
                    f"{op}: Apex's modules cannot have {option}, but state has {prefix}{name}"
                )
        layout = _SELF if targets is None else _layout_of(op, "like", targets, prefix)
        width = _check_heads(op, state[f"{prefix}out_proj.weight"], num_heads, prefix)
        for kind in _kinds(state, f"{prefix}out_proj."):
            pieces = result.pop(f"{prefix}in_proj_{kind}").split(
                [width * n for n in layout.values()]
            )
            for (name, parts), piece in zip(layout.items(), pieces, strict=True):
                result[prefix + name.format(kind)] = _swap(piece, parts, num_heads)
            result[f"{prefix}out_proj_{kind}"] = result.pop(f"{prefix}out_proj.{kind}")
    return result


def _swap(rows: Tensor, outer: int, inner: int) -> Tensor:
    """Reorders rows from `[outer, inner, head size]` to `[inner, outer, head size]`."""
    swapped: Tensor = rows.detach().unflatten(0, (outer, inner, -1)).transpose(0, 1)
    return swapped.clone(memory_format=torch.contiguous_format).flatten(0, 2)


def _copy(state: Mapping[str, Any]) -> dict[str, Any]:
    result = OrderedDict(state)
    if hasattr(state, "_metadata"):  # The versions that load_state_dict shows to other modules.
        vars(result)["_metadata"] = state._metadata
    return result


def _prefixes(state: Mapping[str, Any], name: str) -> list[str]:
    return [key.removesuffix(name) for key in state if f".{key}".endswith(f".{name}")]


def _kinds(keys: Container[str], stem: str) -> list[str]:
    return [kind for kind in ("weight", "bias") if stem + kind in keys]


def _layout_of(op: str, argument: str, keys: Container[str], prefix: str) -> _Layout:
    for layout in (_SELF, _SEPARATE, _ENCDEC):
        if all(prefix + name.format("weight") in keys for name in layout):
            return layout
    raise ValueError(
        f"{op}: {argument} must have input projections beside {prefix}out_proj_weight, but has none"
    )


def _check_heads(op: str, out_weight: Tensor, num_heads: int, prefix: str) -> int:
    width = out_weight.shape[0]
    if num_heads <= 0 or width % num_heads != 0:
        raise ValueError(
            f"{op}: num_heads must be positive and divide the width of "
            f"{prefix.removesuffix('.') or 'the module'}, {width}, but is {num_heads}"
        )
    return width
