"""The differentiable op of the LSTM on our kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._extension import ops
from torch_ext._ops.common.autograd import (
    Context,
    Gradients,
    define_op,
    final_derivative,
    needs_grad,
)

Results = tuple[Tensor, Tensor, Tensor]  # output, h_n and c_n


class LstmArguments(NamedTuple):
    """Time-major, and cast as autocast asks."""

    input: Tensor
    h_0: Tensor
    c_0: Tensor
    weights: list[Tensor]
    lengths: Tensor | None
    num_layers: int
    bidirectional: bool


def _overload(op: Any, input: Tensor, lengths: Tensor | None) -> Any:
    is_on_host = lengths is not None and lengths.is_cpu and not input.is_cpu
    return op.reads_host if is_on_host else op.default


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        lengths: Tensor | None,
        keys: Tensor | None,
        options: tuple[int, bool, float],
        *tensors: Tensor,
    ) -> Results:
        output, h_n, c_n, reserve = _overload(ops.lstm_forward, tensors[0], lengths)(
            *tensors[:3], tensors[3:], lengths, *options, keys, True
        )
        ctx.save_for_backward(lengths, reserve, *tensors)
        ctx.options = options
        return output, h_n, c_n

    @staticmethod
    @final_derivative("lstm")
    def backward(ctx: Context, *grads: Tensor) -> Gradients:
        lengths, reserve, input, h_0, c_0, *weights = ctx.saved_tensors
        wants_input_grad = ctx.needs_input_grad[3]
        gradients = _overload(ops.lstm_backward, input, lengths)(
            input, h_0, c_0, weights, lengths, *ctx.options, reserve, *grads, wants_input_grad
        )
        grad_input = gradients.pop() if wants_input_grad else None
        return None, None, None, grad_input, *gradients


def _run(
    input: Tensor,
    h_0: Tensor,
    c_0: Tensor,
    weights: list[Tensor],
    lengths: Tensor | None,
    keys: Tensor | None,
    *options: Any,
) -> Any:
    if needs_grad(input, h_0, c_0, *weights):
        return _Lstm.apply(lengths, keys, options, input, h_0, c_0, *weights)  # type: ignore[no-untyped-call]
    forward = _overload(ops.lstm_forward, input, lengths)
    return forward(input, h_0, c_0, weights, lengths, *options, keys, False)[:3]


_lstm = define_op(
    "lstm(Tensor input, Tensor h_0, Tensor c_0, Tensor[] weights, Tensor? lengths, Tensor? keys, "
    "int num_layers, bool bidirectional, float dropout) -> (Tensor, Tensor, Tensor)",
    _run,
)


def lstm_op(arguments: LstmArguments, dropout: float, keys: Tensor | None) -> Results:
    input, h_0, c_0, weights, lengths, num_layers, bidirectional = arguments
    results: Results = _lstm(
        input, h_0, c_0, weights, lengths, keys, num_layers, bidirectional, dropout
    )
    return results
