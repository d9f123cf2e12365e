"""Paddle's LSTM, Ascend's RMSNorm and grouped matmul-add, and InfiniOps' SwiGLU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ext._code_formats import CodeType
from torch_ext._extension import bindings, ops
from torch_ext._ops.common.arguments import (
    Indices,
    as_indices,
    check_optional_tensors,
    check_tensors,
)
from torch_ext._ops.norm import rms_norm_backward_quant
from torch_ext._ops.swiglu import swiglu_into


def lstm_forward(
    input: Tensor,
    pre_state: Sequence[Tensor],
    weight_list: Sequence[Tensor],
    sequence_length: Indices | None = None,
    num_layers: int = 1,
    is_bidirec: bool = False,
    dropout_prob: float = 0.0,
    is_test: bool = False,
) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """The LSTM mode of PaddlePaddle's `rnn` operator.

    Below, T is the steps, B the batch, I the input size, H the hidden size, L the layers and D the
    directions.

    Args:
        input (Tensor): `[T, B, I]`, in fp16, bf16, fp32 or fp64.
        pre_state (two Tensors): `(h_0, c_0)`, each `[L * D, B, H]`, as `hx` of `functional.lstm`.
        weight_list (sequence of Tensors): **All matrices, then all biases**, with the shapes and
            type that `functional.lstm` takes. With `j = 2 * (layer * D + direction)`, `W_ih` is at
            `j`, `W_hh` at `j + 1`, `b_ih` at `2 * L * D + j`, and `b_hh` one later.
        sequence_length (Tensor or list of ints, optional): `[B]`, as `lengths` of
            `functional.lstm`.
        num_layers (int): L.
        is_bidirec (bool): If True, D is 2.
        dropout_prob (float): The dropout rate on the output of each layer but the last.
        is_test (bool): True turns dropout off.

    Returns:
        `(out, (h_n, c_n), reserve)`. `out` is `[T, B, D * H]`, of the type of `input`, and the
        states are like `pre_state`. `reserve` is an opaque uint8 tensor for `lstm_backward`.

    Example:
        >>> weights = [torch.randn(128, 16), torch.randn(128, 32), *torch.zeros(2, 128)]
        >>> x, state = torch.randn(5, 3, 16), torch.zeros(2, 1, 3, 32).unbind()
        >>> out, (h_n, c_n), reserve = torch_ext.raw.lstm_forward(x, state, weights, [2, 5, 3])
        >>> out.shape
        torch.Size([5, 3, 32])
    """
    lengths = (
        None
        if sequence_length is None
        else as_indices("lstm_forward", "sequence_length", sequence_length)
    )
    return bindings.lstm_forward(
        input,
        pre_state,
        weight_list,
        lengths,
        num_layers,
        is_bidirec,
        dropout_prob,
        is_test,
    )


def lstm_backward(
    input: Tensor,
    pre_state: Sequence[Tensor],
    weight_list: Sequence[Tensor],
    sequence_length: Indices | None,
    out: Tensor,
    reserve: Tensor,
    out_grad: Tensor,
    state_grad: Sequence[Tensor],
    num_layers: int = 1,
    is_bidirec: bool = False,
    dropout_prob: float = 0.0,
) -> tuple[Tensor, tuple[Tensor, Tensor], list[Tensor]]:
    """The LSTM mode of PaddlePaddle's `rnn_grad` operator.

    Args:
        input (Tensor): As given to `lstm_forward`.
        pre_state (two Tensors): As given to `lstm_forward`.
        weight_list (sequence of Tensors): As given to `lstm_forward`.
        sequence_length (Tensor or list of ints, or None): As given to `lstm_forward`. Other lengths
            are an error.
        out (Tensor): As returned by `lstm_forward`.
        reserve (Tensor): As returned by `lstm_forward`. It is left intact.
        out_grad (Tensor): The gradient of `out`, with its shape and type.
        state_grad (two Tensors): The gradients of `h_n` and `c_n`, with their shapes and types.
        num_layers (int): As given to `lstm_forward`.
        is_bidirec (bool): As given to `lstm_forward`.
        dropout_prob (float): As given to `lstm_forward`. If that applied dropout, another rate is
            an error.

    Returns:
        `(input_grad, pre_state_grad, weight_grad_list)`, with the shapes, types and order of
        `input`, `pre_state` and `weight_list`.

    Example:
        >>> weights = [torch.randn(128, 16), torch.randn(128, 32), *torch.zeros(2, 128)]
        >>> x, zeros = torch.randn(5, 3, 16), torch.zeros(2, 1, 3, 32).unbind()
        >>> given = (x, zeros, weights, [2, 5, 3])
        >>> out, _, reserve = torch_ext.raw.lstm_forward(*given)
        >>> dout = torch.ones_like(out)
        >>> dx, dstate, dweights = torch_ext.raw.lstm_backward(*given, out, reserve, dout, zeros)
        >>> dx.shape, len(dweights)
        (torch.Size([5, 3, 16]), 4)
    """
    return bindings.lstm_backward(
        input,
        pre_state,
        weight_list,
        None
        if sequence_length is None
        else as_indices("lstm_backward", "sequence_length", sequence_length),
        out,
        reserve,
        out_grad,
        state_grad,
        num_layers,
        is_bidirec,
        dropout_prob,
    )


@torch.no_grad()
def rms_norm_forward(x: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`functional.rms_norm_forward` without autograd.

    Args:
        x (Tensor): `[..., *gamma.shape]`, in fp16, bf16, fp32 or fp64.
        gamma (Tensor): The weight, of the type of `x`, or fp32 beside a 16-bit `x`.
        eps (float): Added to the mean square.

    Returns:
        `(y, rstd)`, as from `functional.rms_norm_forward`.

    Example:
        >>> y, rstd = torch_ext.raw.rms_norm_forward(torch.randn(4, 64), torch.ones(64), 1e-6)
        >>> y.shape, rstd.shape
        (torch.Size([4, 64]), torch.Size([4, 1]))
    """
    check_tensors("rms_norm_forward", x=x, gamma=gamma)
    y, rstd = ops.rms_norm_forward.default(x, gamma, None, eps)
    return y, rstd


@torch.no_grad()
def rms_norm_backward(dy: Tensor, x: Tensor, rstd: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    """RMSNorm's backward pass, not quantised.

    Args:
        dy (Tensor): The gradient of the output, with the shape and type of `x`.
        x (Tensor): As given to `rms_norm_forward`.
        rstd (Tensor): As returned by it, with or without the trailing dimensions of size 1.
        gamma (Tensor): As given to `rms_norm_forward`.

    Returns:
        `(dx, dgamma)`. `dx` has the shape and type of `x`. `dgamma` has the shape of `gamma`, and
        is fp32, or fp64 for fp64.

    Example:
        >>> x, gamma = torch.randn(4, 64).bfloat16(), torch.ones(64).bfloat16()
        >>> y, rstd = torch_ext.raw.rms_norm_forward(x, gamma, 1e-6)
        >>> dx, dgamma = torch_ext.raw.rms_norm_backward(torch.ones_like(y), x, rstd, gamma)
        >>> dx.dtype, dgamma.dtype
        (torch.bfloat16, torch.float32)
    """
    check_tensors("rms_norm_backward", dy=dy, x=x, rstd=rstd)
    check_optional_tensors("rms_norm_backward", gamma=gamma)
    dx, dgamma = ops.rms_norm_backward.default(dy, x, rstd, gamma)
    return dx, dgamma


def npu_rms_norm_backward_quant(
    dy: Tensor,
    x: Tensor,
    rstd: Tensor,
    gamma: Tensor,
    scale_x: Tensor | float,
    *,
    offset_x: Tensor | int | None = None,
    div_mode: bool | None = True,
    quant_mode: str = "static",
    dst_type: CodeType = None,
) -> tuple[Tensor, Tensor]:
    """`functional.rms_norm_backward_quant`, with the name and options of Ascend's operator.

    Args:
        dy (Tensor): The gradient of the output, with the shape and type of `x`.
        x (Tensor): As given to `rms_norm_forward`.
        rstd (Tensor): As returned by it, with or without the trailing dimensions of size 1.
        gamma (Tensor): As given to `rms_norm_forward`.
        scale_x (Tensor or float): The scale, as for `functional.rms_norm_backward_quant`.
        offset_x (Tensor or int, optional): The zero point, likewise.
        div_mode (bool): If False, `scale_x` multiplies. None counts as True.
        quant_mode (str): Must be `"static"`.
        dst_type (dtype or int, optional): A type that `functional.rms_norm_backward_quant` takes,
            or one of Ascend's numbers: 1 for int8, and 290 for HiFloat8. None means int8.

    Returns:
        `(dx, dgamma)`, as from `functional.rms_norm_backward_quant`.

    Example:
        >>> from torch_ext.raw import npu_rms_norm_backward_quant, rms_norm_forward
        >>> x, dy, gamma = torch.randn(4, 64), torch.randn(4, 64), torch.ones(64)
        >>> y, rstd = rms_norm_forward(x, gamma, 1e-6)
        >>> dx, dgamma = npu_rms_norm_backward_quant(dy, x, rstd, gamma, 0.5, dst_type=290)
        >>> dx.dtype
        torch.uint8
    """
    if quant_mode != "static":
        raise ValueError(
            f'npu_rms_norm_backward_quant: quant_mode must be "static", but is {quant_mode!r}'
        )
    return rms_norm_backward_quant(
        dy, x, rstd, gamma, scale_x, offset_x=offset_x, div_mode=div_mode, dst_type=dst_type
    )


def npu_groupmatmul_add_fp32(x: Tensor, weight: Tensor, group_list: Indices, grad: Tensor) -> None:
    """`functional.grouped_matmul_add_`, with the name and argument order of MindSpeed's operator.

    Args:
        x (Tensor): `[T, K]`, in fp16, bf16, fp32 or fp64, with its rows sorted by group.
        weight (Tensor): Despite its name, the **gradient of the output**: `[T, N]`, of the type of
            `x`.
        group_list (Tensor or list of ints): `[G]` cumulative ends, on the host or the device of
            `x`. Rows past the last end are always ignored.
        grad (Tensor): The buffer that is added to, as for `functional.grouped_matmul_add_`.

    Example:
        >>> x, dy, grad = torch.ones(12, 16), torch.ones(12, 24), torch.zeros(3 * 16, 24)
        >>> torch_ext.raw.npu_groupmatmul_add_fp32(x, dy, [5, 5, 12], grad)
        >>> grad[::16, 0]
        tensor([5., 0., 7.])
    """
    ends = as_indices("npu_groupmatmul_add_fp32", "group_list", group_list)
    bindings.npu_groupmatmul_add_fp32(x, weight, ends, grad)


def swiglu_forward(input: Tensor, gate: Tensor, out: Tensor | None = None) -> Tensor:
    """`input * silu(gate)`, with the argument order of InfiniOps' `Swiglu`.

    Args:
        input (Tensor): Of any shape, in fp16, bf16, fp32 or fp64.
        gate (Tensor): With the shape and type of `input`.
        out (Tensor, optional): Where to write the result, as for `functional.swiglu`.

    Returns:
        A tensor with the shape and type of `input`; `out`, if that is given.

    Example:
        >>> up, gate = torch.randn(2, 8, 256)
        >>> torch_ext.raw.swiglu_forward(up, gate, out=up) is up
        True
    """
    check_tensors("swiglu_forward", input=input, gate=gate)
    if out is not None:
        return swiglu_into(out, input, gate)
    with torch.no_grad():
        result: Tensor = ops.swiglu_forward.default(input, gate)
    return result


@torch.no_grad()
def swiglu_backward(grad_out: Tensor, input: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    """The backward pass of `swiglu_forward`.

    Args:
        grad_out (Tensor): The gradient of the output, with the shape and type of `input`.
        input (Tensor): As given to `swiglu_forward`, and not overwritten by it.
        gate (Tensor): Likewise.

    Returns:
        `(grad_input, grad_gate)`, with the shape and type of `input`.

    Example:
        >>> grad_out, up, gate = torch.randn(3, 8, 256)
        >>> grad_up, grad_gate = torch_ext.raw.swiglu_backward(grad_out, up, gate)
        >>> torch.testing.assert_close(grad_up, grad_out * torch.nn.functional.silu(gate))
    """
    check_tensors("swiglu_backward", grad_out=grad_out, input=input, gate=gate)
    grad_input, grad_gate = ops.swiglu_backward.default(grad_out, input, gate)
    return grad_input, grad_gate
