"""The residual norms: dropout, a residual connection, and a layer norm or an RMSNorm."""

from typing import Literal, overload

import torch
from torch import Tensor

from torch_ext._extension import ops
from torch_ext._ops.common.arguments import (
    FLOAT_TYPES,
    as_float,
    check_optional_tensors,
    check_tensors,
    dropout_seeds,
    opmath_type,
)
from torch_ext._ops.common.autocast import autocast_type, cast
from torch_ext._ops.common.autograd import (
    Context,
    Gradients,
    define_function,
    final_derivative,
    needs_grad,
    scatter,
)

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


class _ResidualNorm(torch.autograd.Function):
    """Returns the norm and the total, and with `copies_total` a second total that is not saved."""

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
        copies_total: bool,
    ) -> tuple[Tensor, ...]:
        out, *totals, rstd = _forward(
            input,
            residual,
            weight,
            bias,
            seeds,
            p,
            eps,
            is_layer_norm,
            widens_out,
            1 + copies_total,
        )
        mean, rstd = (rstd, totals.pop()) if is_layer_norm else (None, rstd)
        ctx.save_for_backward(totals[0], rstd, mean, weight, seeds)
        ctx.p, ctx.input_type = p, input.dtype
        ctx.set_materialize_grads(False)
        return out, *totals

    @staticmethod
    @final_derivative("dropout_add_norm")
    def backward(ctx: Context, grad_out: Tensor | None, *grad_totals: Tensor | None) -> Gradients:
        total, rstd, mean, weight, seeds = ctx.saved_tensors
        wants_input, wants_residual, wants_weight, wants_bias, *others = ctx.needs_input_grad
        grad_total = grad_totals[-1]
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


_residual_norm = define_function(
    "residual_norm(Tensor input, Tensor residual, Tensor? weight, Tensor? bias, Tensor? seeds, "
    "float p, float eps, bool is_layer_norm, bool widens_out, bool copies_total) -> Tensor[]",
    _ResidualNorm,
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
    types = (input.dtype, residual.dtype)
    if torch.float64 in types:  # The kernels mix the other float types, but not this one.
        input, residual = cast(input, torch.float64), cast(residual, torch.float64)
    if eps is None:
        eps = torch.finfo(opmath_type(input.dtype)).eps

    is_16_bit = types[0] == types[1] and types[0] in FLOAT_TYPES[:2]
    is_cpu = input.is_cpu
    widens_out = (
        is_16_bit and _AUTOCASTS_TO_FP32[is_layer_norm, is_cpu] and autocast_type(input) is not None
    )
    # Where PyTorch's norm saves an fp32 copy of the total, the total may be changed in place.
    copies_total = (
        prenorm
        and (widens_out or (is_16_bit and is_cpu and not is_layer_norm))
        and needs_grad(input, residual, weight, bias)
    )
    p = as_float(p)
    seeds = dropout_seeds(input, p, training)
    results: tuple[Tensor, ...] = _residual_norm(
        input, residual, weight, bias, seeds, p, eps, is_layer_norm, widens_out, copies_total
    )
    return (results[0], results[-1]) if prenorm else results[0]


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
