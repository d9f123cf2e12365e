"""RMSNorm, its quantised backward passes, and dequantisation."""

from collections.abc import Sequence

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
from torch_ext._ops.common.autograd import Context, Gradients, define_function, final_derivative

# The devices on which this version of PyTorch runs its own rms_norm in fp32 under autocast.
_AUTOCASTS_TO_FP32 = {
    device
    for device in ("cpu", "cuda")
    if torch.ops.aten.rms_norm.default.has_kernel_for_dispatch_key(
        getattr(torch.DispatchKey, f"Autocast{device.upper()}")
    )
}

_forward = ops.rms_norm_forward.default  # Looked up once: a tiny call would notice.


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, x: Tensor, gamma: Tensor | None, shape: Sequence[int] | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        y, rstd = _forward(x, gamma, shape, eps)
        ctx.save_for_backward(x, rstd, gamma)
        ctx.dims = len(shape or ())
        ctx.mark_non_differentiable(rstd)
        ctx.set_materialize_grads(False)
        return y, rstd

    @staticmethod
    @final_derivative("rms_norm")
    def backward(ctx: Context, dy: Tensor | None, _: None) -> Gradients:
        if dy is None:
            return None, None, None, None
        dx, dgamma = ops.rms_norm_backward.default(dy, *ctx.saved_tensors, ctx.dims)
        return dx, dgamma if ctx.needs_input_grad[1] else None, None, None


_rms_norm = define_function(
    "rms_norm(Tensor x, Tensor? gamma, SymInt[]? shape, float eps) -> (Tensor, Tensor)",
    _RmsNorm,
)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`. The weight may have any float type."""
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
    """Returns `(y, rstd)`, normalised over gamma's dimensions. Only `y` is differentiable."""
    check_tensors("rms_norm_forward", x=x, gamma=gamma)
    y, rstd = _rms_norm(x, gamma, None, eps)
    return y, rstd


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
    """Returns `(dx, dgamma)`, with `dx / scale_x + offset_x` rounded to `dst_type`, saturating.

    With `div_mode=False` the scale multiplies. `dgamma` is fp32.
    """
    check_tensors("rms_norm_backward_quant", dy=dy, x=x, rstd=rstd, gamma=gamma)
    dx, dgamma = ops.rms_norm_backward_quant.default(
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
    """Returns `(dx, dgamma, scale)`. Each row's scale takes its largest value to the type's."""
    check_tensors("rms_norm_backward_quant_rowwise", dy=dy, x=x, rstd=rstd, gamma=gamma)
    storage = storage_type("rms_norm_backward_quant_rowwise", "dst_type", dst_type)
    dx, dgamma, scale = ops.rms_norm_backward_quant_rowwise.default(dy, x, rstd, gamma, storage)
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
    """Undoes a quantisation with the same scale, offset and `div_mode`.

    uint8 codes need `src_type=torch_ext.hifloat8`.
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
    values: Tensor = ops.dequantize.default(
        codes,
        as_number("dequantize", "scale", scale, torch.float64),
        None if offset is None else as_number("dequantize", "offset", offset),
        div_mode is None or div_mode,
        dtype,
    )
    return values
