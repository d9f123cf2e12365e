"""From any leading dimensions that broadcast, to the ops' `[batch, heads, length, head size]`."""

import math

import torch
from torch import Tensor

from torch_ext._ops.common.errors import ShapeError

_OP = "scaled_dot_product_attention"


def heads_of(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def batch_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's leading dimensions, of which the last counts heads."""
    shapes = [query.shape[:-2], key.shape[:-2], value.shape[:-2]]
    if shapes[0] == shapes[1] == shapes[2]:
        return tuple(shapes[0])
    for i, (name, tensor) in enumerate((("key", key), ("value", value)), start=1):
        if enable_gqa and shapes[i]:
            if heads_of(tensor) == 0 or heads_of(query) % heads_of(tensor) != 0:
                raise ShapeError(
                    f"{_OP}: the heads of {name} must divide the {heads_of(query)} of query, "
                    f"but there are {heads_of(tensor)}"
                )
            shapes[i] = shapes[i][:-1] + torch.Size([1])
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ShapeError(
            f"{_OP}: the leading dimensions of query, key and value must broadcast, but their "
            f"shapes are {list(query.shape)}, {list(key.shape)} and {list(value.shape)}. "
            "For fewer key heads than query heads, pass enable_gqa=True."
        ) from None


def fold(tensor: Tensor, batch: tuple[int, ...], folded: tuple[int, ...], heads: int) -> Tensor:
    """As `[batch, heads, length, size]`."""
    if folded is not batch:
        return tensor.expand(*batch, -1, -1).unsqueeze(1)
    if len(batch) == 2 and tensor.shape[:-2] == (batch[0], heads):
        return tensor
    if heads_of(tensor) not in (1, heads):
        tensor = tensor.repeat_interleave(heads // heads_of(tensor), dim=-3)
    rest = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch[:-1], *rest).reshape(math.prod(batch[:-1]), *rest)


def fold_mask(
    mask: Tensor, batch: tuple[int, ...], folded: tuple[int, ...], lengths: tuple[int, int]
) -> Tensor:
    """With 4 dimensions, of which those that broadcast stay 1 where they can."""
    scores = (*batch, *lengths)
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or any(size not in (1, full) for size, full in pairs):
        raise ShapeError(
            f"{_OP}: attn_mask must broadcast to the scores' shape {list(scores)}, "
            f"but has shape {list(mask.shape)}"
        )
    if len(batch) == 2 and mask.dim() == 4:
        return mask
    mask = mask[(None,) * (max(len(scores), 3) - mask.dim())]
    if folded is not batch:
        return mask.unsqueeze(1)
    rest = mask.shape[-3:]
    if math.prod(mask.shape[:-3]) == 1:
        return mask.reshape(1, *rest)
    return mask.expand(*batch[:-1], *rest).reshape(math.prod(batch[:-1]), *rest)
