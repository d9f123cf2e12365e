import math
import sys
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from torch_ext._arguments import as_float, as_scale, dropout_keys
from torch_ext._autocast import autocast_type, cast, widen_mask
from torch_ext._autograd import needs_grad
from torch_ext.functional._attention_library import (
    attention_route,
    library_attention,
    may_route_attention,
)
from torch_ext.functional._attention_ops import attention_op

_OP = "scaled_dot_product_attention"


class _Causal(IntEnum):
    NONE = 0
    UPPER_LEFT = 1
    LOWER_RIGHT = 2


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_padding_mask: Tensor | None = None,
) -> Tensor:
    """PyTorch's function of this name, in which masks and dropout combine freely.

    In `attn_mask` True attends. In `key_padding_mask`, `[batch, keys]`, True hides. Floats are
    added in both. A query that sees no key gives zeros.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.is_nested:
            raise TypeError(
                f"{_OP}: {name} must be an ordinary strided tensor, but is nested. "
                "Pad it, and pass key_padding_mask."
            )
        if tensor.dim() < 2:
            raise ValueError(
                f"{_OP}: {name} must have at least 2 dimensions, [..., length, head size], "
                f"but has shape {list(tensor.shape)}"
            )
    scale, dropout_p = as_scale(_OP, scale), as_float(dropout_p)
    attn_mask, causal = _split_causal(attn_mask, is_causal, query.shape[-2], key.shape[-2])
    dtype = autocast_type(query)
    query, key, value = cast(query, dtype), cast(key, dtype), cast(value, dtype)
    attn_mask, key_padding_mask = widen_mask(attn_mask, dtype), widen_mask(key_padding_mask, dtype)

    batch = _batch_shape(query, key, value, enable_gqa)
    if key_padding_mask is not None and len(batch) > 2 and key_padding_mask.dim() == 2:
        key_padding_mask = key_padding_mask.repeat_interleave(math.prod(batch[1:-1]), dim=0)
    # With one leading dimension, that is the batch, unless it is asked to hold groups of heads.
    folded = (*batch, 1) if len(batch) == 1 and not enable_gqa else batch
    if attn_mask is not None:
        attn_mask = _fold_mask(attn_mask, batch, folded, (query.shape[-2], key.shape[-2]))
    heads = folded[-1] if folded else 1
    key_heads = _heads(key) if _heads(key) == _heads(value) else heads
    query = _fold(query, batch, folded, heads)
    key, value = _fold(key, batch, folded, key_heads), _fold(value, batch, folded, key_heads)
    out = None
    if may_route_attention(query, dropout_p):
        out = _attend_elsewhere(query, key, value, attn_mask, key_padding_mask, causal, scale)
    if out is None:
        keys = dropout_keys(query, dropout_p, training=True)
        out = attention_op(
            query, key, value, attn_mask, key_padding_mask, keys, dropout_p, scale, int(causal)
        )
    return out if len(batch) == 2 else out.reshape(*batch, *out.shape[2:])


def _attend_elsewhere(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    causal: _Causal,
    scale: float | None,
) -> Tensor | None:
    """None if the call stays ours. PyTorch's kernels take one mask."""
    if causal == _Causal.LOWER_RIGHT and query.shape[2] != key.shape[2]:
        return None
    if padding is not None:
        if mask is not None or padding.shape != (query.shape[0], key.shape[2]):
            return None
        mask = (~padding if padding.dtype == torch.bool else padding)[:, None, None]
    arguments = (query, key, value, mask, causal != _Causal.NONE, scale)
    route = attention_route(*arguments, needs_grad(query, key, value))
    if route is None:
        return None
    route.log(_OP, query)
    return library_attention(*arguments)


def _split_causal(
    attn_mask: Tensor | None, is_causal: bool, queries: int, keys: int
) -> tuple[Tensor | None, _Causal]:
    """Takes torch.nn.attention.bias's causal masks, which hold no data, for what they stand for."""
    # Importing that module takes seconds, and whoever has such a mask has done so.
    bias = sys.modules.get("torch.nn.attention.bias")
    if attn_mask is None or bias is None or not isinstance(attn_mask, bias.CausalBias):
        return attn_mask, _Causal.UPPER_LEFT if is_causal else _Causal.NONE
    causal: Any = attn_mask
    if (causal.seq_len_q, causal.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"{_OP}: a causal attn_mask must be made for {queries} queries and {keys} keys, "
            f"but was made for {causal.seq_len_q} and {causal.seq_len_kv}"
        )
    # Of two causal masks, the one that hides more is the whole story.
    is_lower = causal.variant == bias.CausalVariant.LOWER_RIGHT
    wins = is_lower and (not is_causal or keys < queries)
    return None, _Causal.LOWER_RIGHT if wins else _Causal.UPPER_LEFT


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _batch_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's leading dimensions, of which the last counts heads."""
    shapes = [query.shape[:-2], key.shape[:-2], value.shape[:-2]]
    if shapes[0] == shapes[1] == shapes[2]:
        return tuple(shapes[0])
    for i, (name, tensor) in enumerate((("key", key), ("value", value)), start=1):
        if enable_gqa and shapes[i]:
            if _heads(tensor) == 0 or _heads(query) % _heads(tensor) != 0:
                raise ValueError(
                    f"{_OP}: the heads of {name} must divide the {_heads(query)} of query, "
                    f"but there are {_heads(tensor)}"
                )
            shapes[i] = shapes[i][:-1] + torch.Size([1])
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ValueError(
            f"{_OP}: the leading dimensions of query, key and value must broadcast, but their "
            f"shapes are {list(query.shape)}, {list(key.shape)} and {list(value.shape)}. "
            "For fewer key heads than query heads, pass enable_gqa=True."
        ) from None


def _fold(tensor: Tensor, batch: tuple[int, ...], folded: tuple[int, ...], heads: int) -> Tensor:
    """As `[batch, heads, length, size]`."""
    if folded is not batch:
        return tensor.expand(*batch, -1, -1).unsqueeze(1)
    if len(batch) == 2 and tensor.shape[:-2] == (batch[0], heads):
        return tensor
    if _heads(tensor) not in (1, heads):
        tensor = tensor.repeat_interleave(heads // _heads(tensor), dim=-3)
    rest = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch[:-1], *rest).reshape(math.prod(batch[:-1]), *rest)


def _fold_mask(
    mask: Tensor, batch: tuple[int, ...], folded: tuple[int, ...], lengths: tuple[int, int]
) -> Tensor:
    """With 4 dimensions, of which those that broadcast stay 1 where they can."""
    scores = (*batch, *lengths)
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"{_OP}: attn_mask must broadcast to the scores' shape {list(scores)}, "
            f"but has shape {list(mask.shape)}"
        )
    mask = mask[(None,) * (max(len(scores), 3) - mask.dim())]
    if folded is not batch:
        return mask.unsqueeze(1)
    rest = mask.shape[-3:]
    if math.prod(mask.shape[:-3]) == 1:
        return mask.reshape(1, *rest)
    return mask.expand(*batch[:-1], *rest).reshape(math.prod(batch[:-1]), *rest)
