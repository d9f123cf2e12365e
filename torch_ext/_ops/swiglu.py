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
    """`input * silu(gate)`.

    Args:
        input (Tensor): The up projection, of any shape, in fp16, bf16, fp32 or fp64.
        gate (Tensor): With the shape and type of `input`. It is a keyword because libraries
            disagree on the order of the two.
        out (Tensor, optional): Where to write the result, with the same shape and type. It may be
            exactly `input` or `gate`, but may not overlap either in part, or itself. It is refused
            when a gradient is needed.

    Returns:
        A tensor with the shape and type of `input`; `out`, if that is given.

    Example:
        >>> up, gate = torch.randn(2, 8, 256)
        >>> y = torch_ext.functional.swiglu(up, gate=gate)
        >>> torch.testing.assert_close(y, up * torch.nn.functional.silu(gate))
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
    """`silu(x[..., :H]) * x[..., H:]`: SwiGLU of a fused gate and up projection.

    Args:
        x (Tensor): `[..., 2H]` with the **gate first**, in fp16, bf16, fp32 or fp64.

    Returns:
        `[..., H]`, of the type of `x`.

    Example:
        >>> torch_ext.functional.swiglu_packed(torch.randn(8, 512)).shape
        torch.Size([8, 256])
    """
    check_tensors("swiglu_packed", x=x)
    result: Tensor = _swiglu_packed(x)
    return result
