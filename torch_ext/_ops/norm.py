"""RMSNorm, its quantised backward passes, and dequantisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ext._code_formats import CodeType, storage_type
from torch_ext._extension import ops
from torch_ext._ops.common.arguments import (
    as_number,
    check_optional_tensors,
    check_tensors,
    opmath_type,
)
from torch_ext._ops.common.autocast import autocast_type, cast
from torch_ext._ops.common.autograd import Context, Gradients, define_function
from torch_ext._ops.common.formula import backward_needs_formula, formula_gradients
from torch_ext._ops.common.sharding import Sharding, is_sharded, run_sharded

# The devices on which this version of PyTorch runs its own rms_norm in fp32 under autocast.
_AUTOCASTS_TO_FP32 = {
    device
    for device in ("cpu", "cuda")
    if torch.ops.aten.rms_norm.default.has_kernel_for_dispatch_key(
        getattr(torch.DispatchKey, f"Autocast{device.upper()}")
    )
}

_forward = ops.rms_norm_forward.default  # Looked up once: a tiny call would notice.


def _normalised_dims(gamma: Tensor | None, shape: Sequence[int] | None) -> int:
    return gamma.dim() if shape is None and gamma is not None else len(shape or ())


def rms_norm_formula(
    x: Tensor, gamma: Tensor | None, shape: Sequence[int] | None, eps: float
) -> tuple[Tensor, Tensor]:
    """With the arguments and results of the op `rms_norm`."""
    wide = x.to(opmath_type(x.dtype))
    dims = list(range(-_normalised_dims(gamma, shape), 0))
    rstd = ((wide * wide).mean(dims, keepdim=True) + eps).rsqrt()
    y = wide * rstd if gamma is None else wide * rstd * gamma
    return y.to(x.dtype), rstd.detach()


def _sharding(x: Tensor, gamma: Tensor | None, shape: Sequence[int] | None, **_: Any) -> Sharding:
    rows = range(x.dim() - _normalised_dims(gamma, shape))
    return Sharding({"x": rows}, [rows, rows])


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, x: Tensor, gamma: Tensor | None, shape: Sequence[int] | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        y, rstd = _forward(x, gamma, shape, eps)
        ctx.save_for_backward(x, rstd, gamma)
        ctx.shape, ctx.eps = shape, eps
        ctx.mark_non_differentiable(rstd)
        ctx.set_materialize_grads(False)
        return y, rstd

    @staticmethod
    def backward(ctx: Context, dy: Tensor | None, _: None) -> Gradients:
        if dy is None:
            return None, None, None, None
        x, rstd, gamma = ctx.saved_tensors
        if backward_needs_formula(dy):
            inputs = (x, gamma, ctx.shape, ctx.eps)
            return formula_gradients(rms_norm_formula, inputs, ctx.needs_input_grad, dy, None)
        dx, dgamma = ops.rms_norm_backward.default(dy, x, rstd, gamma, len(ctx.shape or ()))
        return dx, dgamma if ctx.needs_input_grad[1] else None, None, None


_rms_norm = define_function(
    "rms_norm(Tensor x, Tensor? gamma, SymInt[]? shape, float eps) -> (Tensor, Tensor)",
    _RmsNorm,
    rms_norm_formula,
    _sharding,
)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`input / sqrt(mean(input ** 2) + eps) * weight`, as `torch.nn.functional.rms_norm`.

    Args:
        input (Tensor): `[..., *normalized_shape]`, in fp16, bf16, fp32 or fp64.
        normalized_shape (int or sequence of ints): The trailing dimensions that the mean covers.
        weight (Tensor, optional): Of shape `normalized_shape`, in any float type.
        eps (float, optional): None means the machine epsilon of fp32, or of fp64 for fp64 input.

    Returns:
        A tensor with the shape and type of `input`.

    Example:
        >>> torch_ext.functional.rms_norm(torch.tensor([[2.0, -2.0]]), (2,), eps=0.0)
        tensor([[ 1., -1.]])
    """
    check_tensors("rms_norm", input=input)
    check_optional_tensors("rms_norm", weight=weight)
    if _AUTOCASTS_TO_FP32 and input.device.type in _AUTOCASTS_TO_FP32 and autocast_type(input):
        input = cast(input, torch.float32)
    if weight is not None and weight.dtype != input.dtype and weight.is_floating_point():
        weight = weight.to(opmath_type(input.dtype))
    # The dispatcher reads a plain tuple faster than a torch.Size.
    shape = (*normalized_shape,) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    if eps is None:
        eps = torch.finfo(opmath_type(input.dtype)).eps
    y: Tensor = _rms_norm(input, weight, shape, eps)[0]
    return y


def rms_norm_forward(x: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """RMSNorm that also returns `rstd`, which the quantised backward passes need.

    Args:
        x (Tensor): `[..., *gamma.shape]`, in fp16, bf16, fp32 or fp64.
        gamma (Tensor): The weight, whose dimensions are the ones that are normalised. It has the
            type of `x`, or is fp32 beside a 16-bit `x`.
        eps (float): Added to the mean square.

    Returns:
        `(y, rstd)`. `y = x * rstd * gamma` has the shape and type of `x`.
        `rstd = 1 / sqrt(mean(x ** 2) + eps)` has size 1 in the normalised dimensions, and is fp32,
        or fp64 for fp64. Only `y` is differentiable.

    Example:
        >>> x, gamma = torch.randn(4, 10, 64), torch.ones(64)
        >>> y, rstd = torch_ext.functional.rms_norm_forward(x, gamma, 1e-6)
        >>> rstd.shape
        torch.Size([4, 10, 1])
    """
    check_tensors("rms_norm_forward", x=x, gamma=gamma)
    y, rstd = _rms_norm(x, gamma, None, eps)
    return y, rstd


def _run_by_rows(
    op: Any, has_rows: list[bool], dy: Tensor, x: Tensor, rstd: Tensor, gamma: Tensor, *rest: Any
) -> Any:
    """A quantised backward pass. `has_rows` says which results have one row for each of `x`."""
    if not is_sharded(dy, x, rstd, gamma, *rest):
        return op(dy, x, rstd, gamma, *rest)
    rows = range(x.dim() - gamma.dim())
    outputs = [rows if each else () for each in has_rows]
    named = {"dy": dy, "x": x, "rstd": rstd, "gamma": gamma}
    named |= {f"option{i}": value for i, value in enumerate(rest)}
    return run_sharded(op, named, Sharding({"x": rows, "dy": rows, "rstd": rows}, outputs))


@torch.no_grad()
def rms_norm_backward_quant(
    dy: Tensor,
    x: Tensor,
    rstd: Tensor,
    gamma: Tensor,
    scale_x: Tensor | float,
    *,
    offset_x: Tensor | int | None = None,
    div_mode: bool | None = True,
    dst_type: CodeType = torch.int8,
) -> tuple[Tensor, Tensor]:
    """RMSNorm's backward pass, with the input's gradient quantised to 8 bits by a static scale.

    With `d` for the exact gradient of `x`, the codes are `d / scale_x + offset_x`, rounded and
    saturated. The results have no autograd graph.

    Args:
        dy (Tensor): The gradient of the output, with the shape and type of `x`.
        x (Tensor): As given to `rms_norm_forward`.
        rstd (Tensor): As returned by `rms_norm_forward`, with or without its trailing dimensions of
            size 1. It is used as given, and not recomputed.
        gamma (Tensor): As given to `rms_norm_forward`.
        scale_x (Tensor or float): One element of any float type, on the host or the device of `x`.
            On the host it must be positive and finite.
        offset_x (Tensor or int, optional): The zero point: one integer, on the host or that device.
        div_mode (bool): If False, `scale_x` multiplies `d`. None counts as True.
        dst_type (dtype): `torch.int8`, `torch_ext.hifloat8`, `torch.float8_e4m3fn` or
            `torch.float8_e5m2`.

    Returns:
        `(dx, dgamma)`. `dx` holds the codes, with the shape of `x`, in `dst_type` (uint8 for
        HiFloat8). `dgamma` has the shape of `gamma` and the type of `rstd`, and is not quantised.

    Example:
        >>> from torch_ext.functional import rms_norm_backward_quant, rms_norm_forward
        >>> x, dy, gamma = torch.randn(4, 64), torch.randn(4, 64), torch.ones(64)
        >>> y, rstd = rms_norm_forward(x, gamma, 1e-6)
        >>> dx, dgamma = rms_norm_backward_quant(dy, x, rstd, gamma, scale_x=0.05)
        >>> dx.dtype, dgamma.dtype
        (torch.int8, torch.float32)
    """
    check_tensors("rms_norm_backward_quant", dy=dy, x=x, rstd=rstd, gamma=gamma)
    dx, dgamma = _run_by_rows(
        ops.rms_norm_backward_quant.default,
        [True, False],
        dy,
        x,
        rstd,
        gamma,
        as_number("rms_norm_backward_quant", "scale_x", scale_x, torch.float64),
        None if offset_x is None else as_number("rms_norm_backward_quant", "offset_x", offset_x),
        div_mode is None or div_mode,
        storage_type("rms_norm_backward_quant", "dst_type", dst_type),
    )
    return dx, dgamma


@torch.no_grad()
def rms_norm_backward_quant_rowwise(
    dy: Tensor, x: Tensor, rstd: Tensor, gamma: Tensor, *, dst_type: CodeType = torch.int8
) -> tuple[Tensor, Tensor, Tensor]:
    """`rms_norm_backward_quant` with a dynamic scale for each row.

    A row's scale is the largest magnitude in its exact gradient `d`, over the largest value of
    `dst_type`. Its codes are `d / scale`, rounded.

    Args:
        dy (Tensor): The gradient of the output, with the shape and type of `x`.
        x (Tensor): As given to `rms_norm_forward`.
        rstd (Tensor): As for `rms_norm_backward_quant`.
        gamma (Tensor): As given to `rms_norm_forward`.
        dst_type (dtype): As for `rms_norm_backward_quant`.

    Returns:
        `(dx, dgamma, scale)`, the first two as from `rms_norm_backward_quant`. `scale` has the type
        of `rstd` and the shape of `x`, with size 1 in the normalised dimensions. It is 1 for a row
        of zeros, and not finite for a row that holds NaN or infinity.

    Example:
        >>> from torch_ext.functional import rms_norm_backward_quant_rowwise, rms_norm_forward
        >>> x, dy, gamma = torch.randn(4, 64), torch.randn(4, 64), torch.ones(64)
        >>> y, rstd = rms_norm_forward(x, gamma, 1e-6)
        >>> dx, dgamma, scale = rms_norm_backward_quant_rowwise(dy, x, rstd, gamma)
        >>> scale.shape, dx.abs().amax(dim=1).tolist()
        (torch.Size([4, 1]), [127, 127, 127, 127])
    """
    check_tensors("rms_norm_backward_quant_rowwise", dy=dy, x=x, rstd=rstd, gamma=gamma)
    storage = storage_type("rms_norm_backward_quant_rowwise", "dst_type", dst_type)
    dx, dgamma, scale = _run_by_rows(
        ops.rms_norm_backward_quant_rowwise.default,
        [True, False, True],
        dy,
        x,
        rstd,
        gamma,
        storage,
    )
    return dx, dgamma, scale


@torch.no_grad()
def dequantize(
    codes: Tensor,
    scale: Tensor | float,
    offset: Tensor | int | None = None,
    *,
    div_mode: bool | None = True,
    src_type: CodeType = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`(codes - offset) * scale`, which undoes either quantised backward pass. It has no autograd.

    Args:
        codes (Tensor): Of any shape, in int8, uint8, `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        scale (Tensor or float): The scale that made the codes, in any float type. It has one
            element, or else has the rank and device of `codes` and broadcasts to their shape.
        offset (Tensor or int, optional): The zero point that made the codes: one integer.
        div_mode (bool): As when the codes were made. If False, `scale` divides here.
        src_type (dtype, optional): The `dst_type` that made the codes. Only uint8 codes need it, as
            `torch_ext.hifloat8`.
        dtype (dtype): The result's type: fp16, bf16, fp32 or fp64.

    Returns:
        The values, with the shape of `codes`.

    Example:
        >>> codes = torch.tensor([-3, 1, 5], dtype=torch.int8)
        >>> torch_ext.functional.dequantize(codes, scale=0.5, offset=1)
        tensor([-2.,  0.,  2.])
    """
    check_tensors("dequantize", codes=codes)
    if src_type is None and codes.dtype == torch.uint8:
        raise TypeError(
            "dequantize: codes of torch.uint8 need src_type, such as torch_ext.hifloat8, "
            "but it is None"
        )
    storage = codes.dtype if src_type is None else storage_type("dequantize", "src_type", src_type)
    if codes.dtype != storage:
        raise TypeError(
            f"dequantize: codes must be {storage} for src_type {src_type!r}, but are {codes.dtype}"
        )
    arguments = {
        "codes": codes,
        "scale": as_number("dequantize", "scale", scale, torch.float64),
        "offset": None if offset is None else as_number("dequantize", "offset", offset),
        "div_mode": div_mode is None or div_mode,
        "dtype": dtype,
    }
    op, axes = ops.dequantize.default, range(codes.dim())
    values: Tensor = (
        run_sharded(op, arguments, Sharding({"codes": axes, "scale": axes}, [axes]))
        if is_sharded(codes, scale, offset)
        else op(*arguments.values())
    )
    return values
