"""The residual norms: dropout, a residual connection, and a layer norm or an RMSNorm."""

from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor

from torch_ext._extension import ops
from torch_ext._ops.common.arguments import (
    as_float,
    check_optional_tensors,
    check_tensors,
    dropout_seeds,
    opmath_type,
)
from torch_ext._ops.common.autocast import autocast_type, cast
from torch_ext._ops.common.autograd import Context, Gradients, Op, define_op, needs_grad, scatter
from torch_ext._ops.common.dropout import dropout_formula
from torch_ext._ops.common.formula import backward_needs_formula, formula_gradients
from torch_ext._ops.common.sharding import Sharding
from torch_ext._ops.common.split_backward import allow_split_backward

# Looked up once: a tiny call would notice.
_forward = ops.residual_norm_forward.default
_backward = ops.residual_norm_backward.default

# Whether this version of PyTorch runs a norm in fp32 under autocast, by (is_layer_norm, is_cpu).
_AUTOCASTS_TO_FP32 = {
    (is_layer_norm, is_cpu): norm.default.has_kernel_for_dispatch_key(key)
    for is_layer_norm, norm in ((True, torch.ops.aten.layer_norm), (False, torch.ops.aten.rms_norm))
    for is_cpu, key in (
        (True, torch.DispatchKey.AutocastCPU),
        (False, torch.DispatchKey.AutocastCUDA),
    )
}


def _normalise(total: Tensor, weight: Tensor | None, eps: float, is_layer_norm: bool) -> Tensor:
    """The norm without its bias, in the opmath type."""
    x = total.to(opmath_type(total.dtype))
    if is_layer_norm:
        x = x - x.mean(-1, keepdim=True)
    x = x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt()
    return x if weight is None else x * weight.to(x.dtype)


def _formula(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seeds: Tensor | None,
    p: float,
    eps: float,
    is_layer_norm: bool,
    widens_out: bool,
    prenorm: bool,
) -> list[Tensor]:
    dropped = dropout_formula(input.to(opmath_type(input.dtype)), seeds, p)
    total = (residual + dropped).to(torch.promote_types(input.dtype, residual.dtype))
    out = _normalise(total, weight, eps, is_layer_norm)
    if bias is not None:
        out = out + bias.to(out.dtype)
    if not widens_out:
        out = out.to(total.dtype)
    return [out, total] if prenorm else [out]


def _sharding(input: Tensor, prenorm: bool, **_: Any) -> Sharding:
    rows = range(input.dim() - 1)
    return Sharding({"input": rows, "residual": rows}, [rows] * (1 + prenorm), seeds="seeds")


class _ResidualNorm(torch.autograd.Function):
    """Returns the norm, the total that it saves, and with `totals=2` one that it does not save.

    The saved total is always an output, so that a second derivative can flow through it.
    """

    @staticmethod
    def forward(
        ctx: Context,
        input: Tensor,
        residual: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        seeds: Tensor | None,
        p: float,
        eps: float,
        is_layer_norm: bool,
        widens_out: bool,
        totals: int,
    ) -> tuple[Tensor, ...]:
        results: list[Tensor] = _forward(
            input, residual, weight, bias, seeds, p, eps, is_layer_norm, widens_out, totals
        )
        mean = results.pop() if is_layer_norm else None
        rstd = results.pop()
        ctx.save_for_backward(results[1], rstd, mean, weight, seeds)
        ctx.p, ctx.eps, ctx.input_type = p, eps, input.dtype
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(
        ctx: Context,
        grad_out: Tensor | None,
        grad_total: Tensor | None,
        grad_copy: Tensor | None = None,
    ) -> Gradients:
        grad_total = _sum(grad_total, grad_copy)
        if backward_needs_formula(grad_out, grad_total):
            return _formula_backward(ctx, grad_out, grad_total)
        total, rstd, mean, weight, seeds = ctx.saved_tensors
        wants_input, wants_residual, wants_weight, wants_bias, *others = ctx.needs_input_grad
        if grad_out is None:  # Only the total was used, so the norm must add exact zeros.
            grad_out = total = total.new_zeros(()).expand_as(total)
            rstd, mean, weight = torch.zeros_like(rstd), None, None
            wants_weight = wants_bias = False
        # Without dropout or a cast, the input's gradient is the residual's.
        is_distinct = wants_input and (seeds is not None or ctx.input_type != total.dtype)
        grad_residual, *gradients = _backward(
            grad_out,
            grad_total,
            total,
            rstd,
            mean,
            weight,
            seeds,
            ctx.p,
            ctx.input_type if is_distinct else None,
            wants_weight,
            wants_bias,
        )
        grad_input = gradients.pop(0) if is_distinct else grad_residual
        return (
            grad_input if wants_input else None,
            grad_residual if wants_residual else None,
            *scatter(gradients, (wants_weight, wants_bias, *others)),
        )


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _formula_backward(
    ctx: Context, grad_out: Tensor | None, grad_total: Tensor | None
) -> Gradients:
    """Forward did not save its input and residual, so this starts from their total."""
    total, _, mean, weight, seeds = ctx.saved_tensors
    wants_input, wants_residual, wants_weight, wants_bias, *others = ctx.needs_input_grad
    grad_input = grad_weight = grad_bias = None
    if grad_out is not None:
        grad_out = grad_out.to(opmath_type(total.dtype))
        inputs = (total, weight, ctx.eps, mean is not None)
        of_norm, grad_weight = formula_gradients(_normalise, inputs, (True, wants_weight), grad_out)
        grad_total = _sum(grad_total, of_norm)
        if wants_bias:
            grad_bias = grad_out.sum_to_size(total.shape[-1:])
    if wants_input and grad_total is not None:
        grad_input = dropout_formula(grad_total, seeds, ctx.p)
    grad_residual = grad_total if wants_residual else None
    return grad_input, grad_residual, grad_weight, grad_bias, *[None] * len(others)


def _kernels(
    apply: Op,
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seeds: Tensor | None,
    p: float,
    eps: float,
    is_layer_norm: bool,
    widens_out: bool,
    prenorm: bool,
) -> list[Tensor]:
    """Writes only the totals that backward or the caller will read."""
    arguments = (input, residual, weight, bias, seeds, p, eps, is_layer_norm, widens_out)
    if not needs_grad(input, residual, weight, bias):
        results: list[Tensor] = _forward(*arguments, int(prenorm))
        return results[:2]
    if not prenorm:
        return [apply(*arguments, 1)[0]]
    # Where PyTorch's norm saves an fp32 copy of the total, its caller may change the total in
    # place, so ours gets a total of its own. Its rms_norm does so wherever it has no fused kernel.
    is_unfused = not is_layer_norm and (
        input.is_cpu or (weight is not None and weight.dtype != input.dtype)
    )
    needs_copy = widens_out or (is_unfused and _has_16_bit_total(input, residual))
    out, *_, total = apply(*arguments, 1 + needs_copy)
    return [out, total]


def _has_16_bit_total(input: Tensor, residual: Tensor) -> bool:
    return input.dtype == residual.dtype and input.dtype in (torch.float16, torch.bfloat16)


allow_split_backward(_ResidualNorm)
_residual_norm = define_op(
    "residual_norm(Tensor input, Tensor residual, Tensor? weight, Tensor? bias, Tensor? seeds, "
    "float p, float eps, bool is_layer_norm, bool widens_out, bool prenorm) -> Tensor[]",
    partial(_kernels, _ResidualNorm.apply),
    _formula,
    _sharding,
    direct=partial(_kernels, super(torch.autograd.Function, _ResidualNorm).apply),
)


def _dropout_add_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float,
    eps: float | None,
    *,
    training: bool,
    prenorm: bool,
    is_layer_norm: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    op = "dropout_add_layer_norm" if is_layer_norm else "dropout_add_rms_norm"
    check_tensors(op, input=input, residual=residual)
    check_optional_tensors(op, weight=weight, bias=bias)
    if torch.float64 in (input.dtype, residual.dtype):  # The kernels mix only the other types.
        input, residual = cast(input, torch.float64), cast(residual, torch.float64)
    if eps is None:
        eps = torch.finfo(opmath_type(input.dtype)).eps
    widens_out = (
        _AUTOCASTS_TO_FP32[is_layer_norm, input.is_cpu]
        and _has_16_bit_total(input, residual)
        and autocast_type(input) is not None
    )
    p, eps = as_float(p), as_float(eps)
    seeds = dropout_seeds(input, p, training)
    results: list[Tensor] = _residual_norm(
        input, residual, weight, bias, seeds, p, eps, is_layer_norm, widens_out, bool(prenorm)
    )
    return (results[0], results[1]) if prenorm else results[0]


@overload
def dropout_add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float = 0.0,
    eps: float = 1e-5,
    *,
    training: bool = True,
    prenorm: Literal[False] = False,
) -> Tensor: ...
@overload
def dropout_add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float = 0.0,
    eps: float = 1e-5,
    *,
    training: bool = True,
    prenorm: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def dropout_add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float = 0.0,
    eps: float = 1e-5,
    *,
    training: bool = True,
    prenorm: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def dropout_add_layer_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    p: float = 0.0,
    eps: float = 1e-5,
    *,
    training: bool = True,
    prenorm: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`layer_norm(residual + dropout(input))` over the last dimension, with no stored mask.

    Args:
        input (Tensor): `[..., width]`, in fp16, bf16, fp32 or fp64.
        residual (Tensor): Of the same shape, in any float type, such as fp32 beside a 16-bit
            `input`.
        weight (Tensor or None): `[width]`, in any float type. None stands for ones.
        bias (Tensor or None): `[width]`, in any float type. None stands for zeros.
        p (float): The chance that an element of `input` is dropped, from 0 to 1. The others are
            multiplied by 1 / (1 - p), and p = 1 leaves only the residual.
        eps (float): Added to the variance.
        training (bool): False turns dropout off.
        prenorm (bool): If True, also return the sum, which is a pre-norm model's next residual.

    Returns:
        The norm, or with `prenorm` `(norm, total)`, where `total = residual + dropout(input)`. Both
        are differentiable, and have the shape of `input` and the type that PyTorch gives the sum.
        Where autocast runs PyTorch's `layer_norm` in fp32, as it does on CUDA, the norm is fp32.

    Example:
        >>> x, residual = torch.tensor([[1.0, 2.0]]), torch.tensor([[0.0, 3.0]])
        >>> torch_ext.functional.dropout_add_layer_norm(x, residual, None, None, prenorm=True)
        (tensor([[-1.0000,  1.0000]]), tensor([[1., 5.]]))
    """
    return _dropout_add_norm(
        input,
        residual,
        weight,
        bias,
        p,
        eps,
        training=training,
        prenorm=prenorm,
        is_layer_norm=True,
    )


@overload
def dropout_add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    p: float = 0.0,
    eps: float | None = None,
    *,
    training: bool = True,
    prenorm: Literal[False] = False,
) -> Tensor: ...
@overload
def dropout_add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    p: float = 0.0,
    eps: float | None = None,
    *,
    training: bool = True,
    prenorm: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def dropout_add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    p: float = 0.0,
    eps: float | None = None,
    *,
    training: bool = True,
    prenorm: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def dropout_add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    p: float = 0.0,
    eps: float | None = None,
    *,
    training: bool = True,
    prenorm: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rms_norm(residual + dropout(input))` over the last dimension, with no stored mask.

    Args:
        input (Tensor): `[..., width]`, in fp16, bf16, fp32 or fp64.
        residual (Tensor): Of the same shape, in any float type, such as fp32 beside a 16-bit
            `input`.
        weight (Tensor or None): `[width]`, in any float type. None stands for ones.
        p (float): The chance that an element of `input` is dropped, from 0 to 1. The others are
            multiplied by 1 / (1 - p), and p = 1 leaves only the residual.
        eps (float, optional): Added to the mean square. None means the machine epsilon of fp32, or
            of fp64 for an fp64 sum.
        training (bool): False turns dropout off.
        prenorm (bool): If True, also return the sum, which is a pre-norm model's next residual.

    Returns:
        The norm, or with `prenorm` `(norm, total)`, where `total = residual + dropout(input)`. Both
        are differentiable, and have the shape of `input` and the type that PyTorch gives the sum.
        Where autocast runs PyTorch's `rms_norm` in fp32, the norm is fp32.

    Example:
        >>> x, residual = torch.ones(2, 8, dtype=torch.bfloat16), torch.ones(2, 8)
        >>> out = torch_ext.functional.dropout_add_rms_norm(x, residual, torch.ones(8), p=0.1)
        >>> out.shape, out.dtype
        (torch.Size([2, 8]), torch.float32)
    """
    return _dropout_add_norm(
        input,
        residual,
        weight,
        None,
        p,
        eps,
        training=training,
        prenorm=prenorm,
        is_layer_norm=False,
    )
