"""The differentiable op of the LSTM on our kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._extension import ops
from torch_ext._ops.common.autograd import (
    Context,
    Gradients,
    define_op,
    needs_grad,
)
from torch_ext._ops.common.formula import backward_needs_formula, formula_gradients
from torch_ext._ops.common.host_reads import allow_host_indices
from torch_ext._ops.common.sharding import Axes, Sharding
from torch_ext._ops.common.snapshots import snapshot
from torch_ext._ops.common.split_backward import allow_split_backward
from torch_ext._ops.lstm.formula import lstm_formula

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


allow_host_indices(ops.lstm_forward, ops.lstm_backward)


def _overload(op: Any, input: Tensor, lengths: Tensor | None) -> Any:
    is_on_host = lengths is not None and lengths.is_cpu and not input.is_cpu
    return op.reads_host if is_on_host else op.default


@allow_split_backward
class _Lstm(torch.autograd.Function):
    """The weights come one by one, as autograd does not look into a list."""

    @staticmethod
    def forward(
        ctx: Context,
        lengths: Tensor | None,
        seeds: Tensor | None,
        options: dict[str, Any],
        input: Tensor,
        h_0: Tensor,
        c_0: Tensor,
        *weights: Tensor,
    ) -> Results:
        output, h_n, c_n, reserve = _overload(ops.lstm_forward, input, lengths)(
            input, h_0, c_0, weights, lengths, **options, keys=seeds, keeps_reserve=True
        )
        ctx.save_for_backward(snapshot(ctx, lengths), seeds, reserve, input, h_0, c_0, *weights)
        ctx.options, ctx.wants_input_grad = options, input.requires_grad
        return output, h_n, c_n

    @staticmethod
    def backward(
        ctx: Context, grad_output: Tensor, grad_h_n: Tensor, grad_c_n: Tensor
    ) -> Gradients:
        lengths, seeds, reserve, input, h_0, c_0, *weights = ctx.saved_tensors
        grads = (grad_output, grad_h_n, grad_c_n)
        if backward_needs_formula(*grads):
            inputs = (lengths, seeds, ctx.options, input, h_0, c_0, *weights)
            return formula_gradients(_formula_of_function, inputs, ctx.needs_input_grad, *grads)
        gradients = _overload(ops.lstm_backward, input, lengths)(
            *(input, h_0, c_0, weights, lengths),
            **ctx.options,
            reserve=reserve,
            grad_output=grad_output,
            grad_h_n=grad_h_n,
            grad_c_n=grad_c_n,
            wants_input_grad=ctx.wants_input_grad,
        )
        grad_input = gradients.pop() if ctx.wants_input_grad else None
        return None, None, None, grad_input, *gradients


def _formula_of_function(
    lengths: Tensor | None, seeds: Tensor | None, options: dict[str, Any], *tensors: Tensor
) -> Results:
    """The formula, with its arguments in the order of `_Lstm.forward`."""
    input, h_0, c_0, *weights = tensors
    return lstm_formula(input, h_0, c_0, weights, lengths, seeds, **options)


def _sharding(**_: Any) -> Sharding:
    batch = (None, 0)
    inputs: dict[str, Axes] = {"input": batch, "h_0": batch, "c_0": batch, "lengths": (0,)}
    return Sharding(inputs, [batch] * 3, seeds="keys")


def _run(
    input: Tensor,
    h_0: Tensor,
    c_0: Tensor,
    weights: list[Tensor],
    lengths: Tensor | None,
    seeds: Tensor | None,
    num_layers: int,
    bidirectional: bool,
    dropout: float,
) -> Any:
    options = {"num_layers": num_layers, "bidirectional": bidirectional, "dropout": dropout}
    if needs_grad(input, h_0, c_0, *weights):
        return _Lstm.apply(lengths, seeds, options, input, h_0, c_0, *weights)  # type: ignore[no-untyped-call]
    output, h_n, c_n, _ = _overload(ops.lstm_forward, input, lengths)(
        input, h_0, c_0, weights, lengths, **options, keys=seeds, keeps_reserve=False
    )
    return output, h_n, c_n


_lstm = define_op(
    "lstm(Tensor input, Tensor h_0, Tensor c_0, Tensor[] weights, Tensor? lengths, Tensor? keys, "
    "int num_layers, bool bidirectional, float dropout) -> (Tensor, Tensor, Tensor)",
    _run,
    lstm_formula,
    _sharding,
)


def lstm_op(arguments: LstmArguments, dropout: float, seeds: Tensor | None) -> Results:
    input, h_0, c_0, weights, lengths, num_layers, bidirectional = arguments
    results: Results = _lstm(
        input, h_0, c_0, weights, lengths, seeds, num_layers, bidirectional, dropout
    )
    return results
