"""Grouped matmul and grouped matmul-add, as functions."""

import torch
from torch import Tensor

from torch_ext._extension import ops
from torch_ext._ops.common.arguments import Indices, as_indices, check_tensors
from torch_ext._ops.common.autocast import autocast_type, cast
from torch_ext._ops.grouped.autograd import apply_with_main_grad, grouped_matmul_op
from torch_ext._ops.grouped.library import overload_for, uses_grouped_mm


def grouped_matmul(
    x: Tensor, weight: Tensor, group_ends: Indices, *, allow_trailing: bool = False
) -> Tensor:
    """Multiplies each group of the rows of `x`, `[T, K]`, by its matrix in `weight`, `[G, K, N]`.

    `group_ends` holds each group's cumulative end. The last must be T; with `allow_trailing`, rows
    past it are ignored and give zeros.
    """
    return grouped_linear(
        x, weight, None, group_ends, allow_trailing, is_transposed=True, honours_main_grad=False
    )


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group_ends: Indices,
    allow_trailing: bool,
    *,
    is_transposed: bool = False,
    honours_main_grad: bool = True,
) -> Tensor:
    """`grouped_matmul` for a layer's parameters. `weight` is `[G, out, in]`, or else transposed."""
    check_tensors("grouped_matmul", x=x, weight=weight)
    dtype, ends = autocast_type(x), as_indices("grouped_matmul", "group_ends", group_ends)
    x = cast(x, dtype)
    has_main_grad = honours_main_grad and hasattr(weight, "main_grad")
    run = apply_with_main_grad if has_main_grad else grouped_matmul_op
    is_linear = not is_transposed
    in_pytorch = uses_grouped_mm(x, weight, bias is not None, allow_trailing)
    y: Tensor = run(
        x, weight, bias, ends, allow_trailing, is_linear, honours_main_grad, dtype, in_pytorch
    )
    return y


@torch.no_grad()
def grouped_matmul_add_(
    grad: Tensor, x: Tensor, dy: Tensor, group_ends: Indices, *, allow_trailing: bool = False
) -> Tensor:
    """`grad[g] += x[group g].T @ dy[group g]` in fp32, for every group. Returns `grad`.

    `grad` is `[G, K, N]`, or any contiguous tensor of that many elements.
    """
    check_tensors("grouped_matmul_add_", grad=grad, x=x, dy=dy)
    dtype, ends = autocast_type(x), as_indices("grouped_matmul_add_", "group_ends", group_ends)
    x, dy = cast(x, dtype), cast(dy, dtype)
    overload_for(ops.grouped_matmul_add_, x, ends)(grad, x, dy, ends, allow_trailing)
    return grad
