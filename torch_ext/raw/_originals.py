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
    """Returns `(out, (h, c), reserve)`. `weight_list` holds all matrices, and then all biases."""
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
    """Returns `(input_grad, pre_state_grad, weight_grad_list)`, and leaves `reserve` intact."""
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
    """Returns `(y, rstd)`; `rstd` has trailing ones."""
    check_tensors("rms_norm_forward", x=x, gamma=gamma)
    y, rstd = ops.rms_norm_forward.default(x, gamma, None, eps)
    return y, rstd


@torch.no_grad()
def rms_norm_backward(dy: Tensor, x: Tensor, rstd: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `(dx, dgamma)`; `dgamma` is fp32."""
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
    """`functional.rms_norm_backward_quant`. `dst_type` may be 1 for int8 or 290 for HiFloat8."""
    if quant_mode != "static":
        raise ValueError(
            f'npu_rms_norm_backward_quant: quant_mode must be "static", but is {quant_mode!r}'
        )
    return rms_norm_backward_quant(
        dy, x, rstd, gamma, scale_x, offset_x=offset_x, div_mode=div_mode, dst_type=dst_type
    )


def npu_groupmatmul_add_fp32(x: Tensor, weight: Tensor, group_list: Indices, grad: Tensor) -> None:
    """`grad[g] += x[group g].T @ weight[group g]`, where `weight` is the output's gradient."""
    ends = as_indices("npu_groupmatmul_add_fp32", "group_list", group_list)
    bindings.npu_groupmatmul_add_fp32(x, weight, ends, grad)


def swiglu_forward(input: Tensor, gate: Tensor, out: Tensor | None = None) -> Tensor:
    """`input * silu(gate)`."""
    check_tensors("swiglu_forward", input=input, gate=gate)
    if out is not None:
        return swiglu_into(out, input, gate)
    with torch.no_grad():
        result: Tensor = ops.swiglu_forward.default(input, gate)
    return result


@torch.no_grad()
def swiglu_backward(grad_out: Tensor, input: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `(grad_input, grad_gate)`."""
    check_tensors("swiglu_backward", grad_out=grad_out, input=input, gate=gate)
    grad_input, grad_gate = ops.swiglu_backward.default(grad_out, input, gate)
    return grad_input, grad_gate
