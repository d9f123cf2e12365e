"""SwiGLU, of two tensors or of the halves of one."""

import torch
from torch import Tensor

from torch_ext._extension import ops
from torch_ext._ops.common.arguments import check_tensors
from torch_ext._ops.common.autocast import autocast_type
from torch_ext._ops.common.autograd import (
    Context,
    Gradients,
    define_function,
    final_derivative,
    needs_grad,
)


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, input: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(input, gate)
        out: Tensor = ops.swiglu_forward.default(input, gate)
        return out

    @staticmethod
    @final_derivative("swiglu")
    def backward(ctx: Context, grad_out: Tensor) -> Gradients:
        return tuple(ops.swiglu_backward.default(grad_out, *ctx.saved_tensors))


class _SwigluPacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        out: Tensor = ops.swiglu_packed_forward.default(x)
        return out

    @staticmethod
    @final_derivative("swiglu_packed")
    def backward(ctx: Context, grad_out: Tensor) -> Gradients:
        return (ops.swiglu_packed_backward.default(grad_out, *ctx.saved_tensors),)


_swiglu = define_function("swiglu(Tensor input, Tensor gate) -> Tensor", _Swiglu)
_swiglu_packed = define_function("swiglu_packed(Tensor x) -> Tensor", _SwigluPacked)


def swiglu(input: Tensor, *, gate: Tensor, out: Tensor | None = None) -> Tensor:
    """`input * silu(gate)`, for tensors of one shape with any strides.

    `out` may be exactly `input` or `gate`, and cannot be given when a gradient is needed.
    """
    check_tensors("swiglu", input=input, gate=gate)
    if input.dtype != gate.dtype and autocast_type(input) is not None:
        wider = torch.promote_types(input.dtype, gate.dtype)
        input, gate = input.to(wider), gate.to(wider)
    if out is not None:
        return swiglu_into(out, input, gate)
    result: Tensor = _swiglu(input, gate)
    return result


def swiglu_into(out: Tensor, input: Tensor, gate: Tensor) -> Tensor:
    check_tensors("swiglu", out=out)
    if needs_grad(input, gate, out):
        raise RuntimeError(
            "swiglu: out cannot be given when input, gate or out requires a gradient. "
            "Leave it out, or call under torch.no_grad()."
        )
    ops.swiglu_forward_out.default(input, gate, out)
    return out


def swiglu_packed(x: Tensor) -> Tensor:
    """SwiGLU of the halves of `x`, `[..., 2H]` with the gate first. The result is `[..., H]`."""
    check_tensors("swiglu_packed", x=x)
    result: Tensor = _swiglu_packed(x)
    return result
