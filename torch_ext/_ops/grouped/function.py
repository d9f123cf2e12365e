from typing import Any

import torch
from torch import Tensor

from torch_ext._extension import ops
from torch_ext._ops.common.arguments import Indices, as_indices, check_tensors
from torch_ext._ops.common.autocast import autocast_type, cast
from torch_ext._ops.common.autograd import (
    Context,
    Gradients,
    define_function,
    final_derivative,
    needs_grad,
)
from torch_ext._ops.grouped.library import overload_for, uses_grouped_mm
from torch_ext._ops.grouped.main_grad import add_to_main_grad


class _GroupedMatmul(torch.autograd.Function):
    """The parameters come uncast, so that an fp32 gradient never passes through 16 bits."""

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group_ends: Tensor,
        allow_trailing: bool,
        is_linear: bool,
        honours_main_grad: bool,
        dtype: torch.dtype | None,
        uses_grouped_mm: bool = False,
    ) -> Tensor:
        matrices = weight
        if dtype is not None:
            with torch.enable_grad():  # or the input's gradient would not depend on the weight
                matrices = cast(weight, dtype)
        y: Tensor = overload_for(ops.grouped_matmul_forward, x, group_ends)(
            x,
            matrices.mT if is_linear else matrices,
            cast(bias, dtype),
            group_ends,
            allow_trailing,
            uses_grouped_mm,
        )
        wants_dx, wants_grad_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(
            x if wants_grad_weight else None, matrices if wants_dx else None, group_ends
        )
        ctx.is_column_major = matrices.stride(1) < matrices.stride(2)
        ctx.allow_trailing, ctx.is_linear = allow_trailing, is_linear
        ctx.uses_grouped_mm = uses_grouped_mm
        ctx.is_opmath = [_grad_type(p) == torch.float32 for p in (weight, bias)]
        # An attribute, as FSDP2 shows main_grad only during backward.
        ctx.parameter = weight if honours_main_grad else None
        return y

    @staticmethod
    @final_derivative("grouped_matmul")
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        x, weight, group_ends = ctx.saved_tensors
        groups = (group_ends, ctx.allow_trailing)
        dx = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            matrices = weight if ctx.is_linear else weight.mT
            multiply = overload_for(ops.grouped_matmul_forward, dy, group_ends)
            dx = multiply(dy, matrices, None, *groups, ctx.uses_grouped_mm)
        if ctx.needs_input_grad[1]:
            reduce = overload_for(ops.grouped_weight_grad, dy, group_ends)
            rows, cols = (dy, x) if ctx.is_linear else (x, dy)
            if getattr(ctx.parameter, "main_grad", None) is not None:
                grad_weight = add_to_main_grad(ctx, _grad_type(ctx.parameter), rows, cols, *groups)
            elif ctx.is_column_major:  # laid out as the weight is, to spare a copy
                grad_weight = reduce(cols, rows, *groups, ctx.is_opmath[0]).mT
            else:
                grad_weight = reduce(rows, cols, *groups, ctx.is_opmath[0])
        if ctx.needs_input_grad[2]:
            add_up = overload_for(ops.grouped_bias_grad, dy, group_ends)
            grad_bias = add_up(dy, *groups, ctx.is_opmath[1])
        return dx, grad_weight, grad_bias, None, None, None, None, None, None


def _grad_type(parameter: Tensor | None) -> torch.dtype | None:
    if parameter is None:
        return None
    if torch.compiler.is_dynamo_compiling():  # which cannot read grad_dtype
        return parameter.dtype
    return (parameter.grad_dtype if parameter.is_leaf else None) or parameter.dtype


_grouped_matmul = define_function(
    "grouped_matmul(Tensor x, Tensor weight, Tensor? bias, Tensor group_ends, bool allow_trailing, "
    "bool is_linear, bool honours_main_grad, ScalarType? dtype, bool uses_grouped_mm=False) "
    "-> Tensor",
    _GroupedMatmul,
)


def grouped_matmul(
    x: Tensor, weight: Tensor, group_ends: Indices, *, allow_trailing: bool = False
) -> Tensor:
    """Multiplies each group of the rows of `x`, `[T, K]`, by its matrix in `weight`, `[G, K, N]`.

    `group_ends` holds each group's cumulative end. The last must be T; with `allow_trailing`, rows
    past it are ignored and give zeros.
    """
    check_tensors("grouped_matmul", x=x, weight=weight)
    dtype, ends = autocast_type(x), as_indices("grouped_matmul", "group_ends", group_ends)
    x = cast(x, dtype)
    leaves = uses_grouped_mm(x, weight, False, allow_trailing)
    y: Tensor = _grouped_matmul(x, weight, None, ends, allow_trailing, False, False, dtype, leaves)
    return y


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group_ends: Indices,
    allow_trailing: bool,
    *,
    is_transposed: bool = False,
) -> Tensor:
    """The same for a parameter, whose `main_grad` is honoured: `[G, out, in]`, or transposed."""
    check_tensors("grouped_matmul", x=x, weight=weight)
    dtype, ends = autocast_type(x), as_indices("grouped_matmul", "group_ends", group_ends)
    x = cast(x, dtype)
    leaves = uses_grouped_mm(x, weight, bias is not None, allow_trailing)
    arguments = (x, weight, bias, ends, allow_trailing, not is_transposed, True, dtype, leaves)
    # A registered op must not write to a tensor that is not among its arguments.
    run = _apply_with_main_grad if hasattr(weight, "main_grad") else _grouped_matmul
    y: Tensor = run(*arguments)
    return y


def _apply_with_main_grad(x: Tensor, weight: Any, *rest: Any) -> Any:
    is_compiling = torch.compiler.is_dynamo_compiling()
    if is_compiling and hasattr(weight, "grad_added_to_main_grad") and needs_grad(weight):
        weight.grad_added_to_main_grad = True  # A compiled backward cannot set an attribute.
    return _GroupedMatmul.apply(x, weight, *rest)  # type: ignore[no-untyped-call]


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
