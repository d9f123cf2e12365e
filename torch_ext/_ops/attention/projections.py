"""The projections on either side of attention, in plain PyTorch.

They serve a block whose core is not ours to fuse: PyTorch's attention, the formula, or a softmax
whose weights the caller wants back.
"""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import linear


class Projection(NamedTuple):
    source: Tensor
    weight: Tensor
    bias: Tensor | None
    parts: int  # How many of Q, K and V are packed in the rows of `weight`.


def project_heads(
    projections: list[Projection], heads: int, *, is_batch_first: bool
) -> list[Tensor]:
    """Q, K and V, as views of the shape `[batch, heads, length, head size]`."""
    results: list[Tensor] = []
    for source, weight, bias, parts in projections:
        packed = linear(source, weight, bias)
        results += split_heads(packed, parts, heads, is_batch_first=is_batch_first)
    return results


def split_heads(
    packed: Tensor, parts: int, heads: int, *, is_batch_first: bool, is_interleaved: bool = False
) -> list[Tensor]:
    """The parts of one projection, as views of the shape `[batch, heads, length, head size]`."""
    if is_interleaved:
        split = packed.unflatten(2, (heads, parts, -1)).unbind(3)
    else:
        split = packed.unflatten(2, (parts, heads, -1)).unbind(2)
    return [part.transpose(1, 2) if is_batch_first else part.permute(1, 2, 0, 3) for part in split]


def project_output(
    context: Tensor, weight: Tensor, bias: Tensor | None, *, is_batch_first: bool
) -> Tensor:
    """From `[batch, heads, length, head size]` to the layout of the block's input."""
    context = context.transpose(1, 2) if is_batch_first else context.permute(2, 0, 1, 3)
    return linear(context.flatten(2), weight, bias)
