"""The LSTM as a function, on a padded batch or on the data of a PackedSequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from torch_ext._extension import bindings
from torch_ext._ops.common.arguments import (
    Indices,
    as_indices,
    check_tensors,
    dropout_seeds,
    opmath_type,
)
from torch_ext._ops.common.autocast import autocast_type, cast
from torch_ext._ops.common.errors import ArgumentTypeError, ShapeError
from torch_ext._ops.common.formula import is_transformed
from torch_ext._ops.lstm.autograd import LstmArguments, lstm_op
from torch_ext._ops.lstm.compiled import run_compiled
from torch_ext._ops.lstm.library import goes_to_library, run_in_library

State = tuple[Tensor, Tensor]


def lstm(
    input: Tensor,
    hx: State | None,
    weights: Sequence[Tensor],
    lengths: Indices | None = None,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    dropout: float = 0.0,
    training: bool = True,
    batch_first: bool = False,
) -> tuple[Tensor, State]:
    """A multi-layer LSTM over a padded batch, with a length for each sequence.

    Below, T is the steps, B the batch, I the input size, H the hidden size, L the layers and D the
    directions. P is the size of the projection, or H if there is none.

    Args:
        input (Tensor): `[T, B, I]`, in fp16, bf16, fp32 or fp64.
        hx (tuple of two Tensors, or None): The first state: `h_0`, `[L * D, B, P]`, and `c_0`,
            `[L * D, B, H]`, both indexed by `layer * D + direction`. They have the type of `input`,
            but beside 16-bit input `c_0` may be fp32. None means zeros.
        weights (sequence of Tensors): In the type of `input` and the order of `torch.nn.LSTM`'s
            parameters. Each layer and direction has `W_ih`, `[4H, I]` in the first layer and
            `[4H, D * P]` after it; `W_hh`, `[4H, P]`; optionally `b_ih` and `b_hh`, `[4H]`; and
            optionally `W_hr`, `[P, H]`. The gates are in the order input, forget, cell, output.
        lengths (Tensor or list of ints, optional): `[B]` integers from 0 to T, in any order, on the
            host or the device of `input`. None gives every sequence T steps.
        num_layers (int): L.
        bidirectional (bool): If True, D is 2.
        dropout (float): The dropout rate on the output of each layer but the last, from 0 to 1.
        training (bool): False turns dropout off. Backward works either way.
        batch_first (bool): If True, `input` and `output` start with `[B, T]`. The states do not
            change.

    Returns:
        `(output, (h_n, c_n))`. `output` is `[T, B, D * P]`, with the forward direction first and
        zeros past each length. `h_n` and `c_n` are each sequence's state after its own last step,
        with the shapes and types of `h_0` and `c_0`. With no `hx`, `c_n` is fp32 under autocast,
        and otherwise has the type of `input`.

    Example:
        >>> weights = list(torch.nn.LSTM(16, 32).parameters())
        >>> x = torch.randn(5, 3, 16)
        >>> output, (h_n, c_n) = torch_ext.functional.lstm(x, None, weights, lengths=[2, 5, 3])
        >>> output.shape, h_n.shape
        (torch.Size([5, 3, 32]), torch.Size([1, 3, 32]))
        >>> torch.equal(h_n[0, 0], output[1, 0])  # The first sequence ends after two steps.
        True
    """
    check_tensors("lstm", input=input)
    if input.dim() != 3:
        raise ShapeError(f"lstm: input must have 3 dimensions, but has shape {list(input.shape)}")
    input = cast(input.transpose(0, 1) if batch_first else input, autocast_type(input))
    arguments = _prepare(input, hx, weights, lengths, num_layers, bidirectional)
    output, state = _run(arguments, hx, dropout, training)
    return output.transpose(0, 1) if batch_first else output, state


def packed_lstm(
    data: Tensor,
    hx: State | None,
    weights: Sequence[Tensor],
    *,
    batch_sizes: Tensor,
    num_layers: int,
    bidirectional: bool,
    dropout: float,
    training: bool,
) -> tuple[Tensor, State]:
    """`lstm` on the data of a PackedSequence, `[rows, features]`. `hx` is sorted as that is."""
    data = cast(data, autocast_type(data))
    if not torch.compiler.is_compiling() and len(data) == int(batch_sizes.sum()) > 0:
        # A library takes the rows as they are. For the choice and the checks, this has the sizes.
        as_padded = data[:1].expand(len(batch_sizes), int(batch_sizes[0]), -1)
        arguments = _prepare(as_padded, hx, weights, None, num_layers, bidirectional)
        return _run(arguments, hx, dropout, training, PackedSequence(data, batch_sizes))
    padded, lengths = pad_packed_sequence(PackedSequence(data, batch_sizes))
    arguments = _prepare(padded, hx, weights, lengths, num_layers, bidirectional)
    output, state = _run(arguments, hx, dropout, training)
    return pack_padded_sequence(output, lengths).data, state


def check_state(op: str, hx: Any) -> None:
    if isinstance(hx, Sequence) and len(hx) == 2:
        return check_tensors(op, **{"h_0 in hx": hx[0], "c_0 in hx": hx[1]})
    opening = f"{op}: hx must be None or 2 tensors, (h_0, c_0), but is"
    if isinstance(hx, Tensor):
        raise ShapeError(f"{opening} one tensor")
    if isinstance(hx, Sequence):
        raise ShapeError(f"{opening} a sequence of {len(hx)}")
    raise ArgumentTypeError(f"{opening} of type {type(hx).__name__}")


def _prepare(
    input: Tensor,
    hx: State | None,
    weights: Sequence[Tensor],
    lengths: Indices | None,
    num_layers: int,
    bidirectional: bool,
) -> LstmArguments:
    dtype = autocast_type(input)
    if isinstance(weights, Tensor) or not hasattr(weights, "__iter__"):
        found = "None" if weights is None else f"of type {type(weights).__name__}"
        raise ArgumentTypeError(f"lstm: weights must be a sequence of tensors, but is {found}")
    weights = list(weights)
    for index, weight in enumerate(weights):
        if not isinstance(weight, Tensor):
            check_tensors("lstm", **{f"weights[{index}]": weight})
    if dtype is not None:
        weights = [cast(weight, dtype) for weight in weights]
    directions = 2 if bidirectional else 1
    if hx is None:
        slots = num_layers * directions
        cell_type = input.dtype if dtype is None else opmath_type(input.dtype)
        hx = _zero_state(input, weights, max(slots, 0), cell_type)
    else:
        check_state("lstm", hx)
    h_0, c_0 = hx
    return LstmArguments(
        input,
        cast(h_0, dtype),
        c_0 if dtype in (None, c_0.dtype) else cast(c_0, torch.float32),
        weights,
        None if lengths is None else as_indices("lstm", "lengths", lengths),
        num_layers,
        directions == 2,
    )


def _run(
    arguments: LstmArguments,
    hx: State | None,
    dropout: float,
    training: bool,
    packed: PackedSequence | None = None,
) -> tuple[Tensor, State]:
    """On the backend that is chosen. With `packed`, the input only has the padded sizes."""
    input, c_0 = arguments.input, arguments.c_0
    p = dropout if training and arguments.num_layers > 1 else 0.0
    if goes_to_library(arguments, p, is_packed=packed is not None):
        if torch.compiler.is_compiling():  # The op checks, and the compiler then drops it.
            lstm_op(arguments, dropout, None)
        else:
            bindings.check_lstm(*arguments, dropout)
        if input.dtype == torch.float16 == autocast_type(input):  # As PyTorch's autocast does.
            arguments = arguments._replace(c_0=c_0.half())
        if packed is not None:
            arguments = arguments._replace(input=packed.data)
            output, h_n, c_n = run_in_library(arguments, p, packed.batch_sizes)
        elif torch.compiler.is_compiling():
            output, h_n, c_n = run_compiled(arguments, p)
        else:
            output, h_n, c_n = run_in_library(arguments, p)
    else:
        if packed is not None:
            padded, lengths = _padded(packed)
            arguments = arguments._replace(input=padded, lengths=lengths)
        seeds = dropout_seeds(input, dropout, training, uses=arguments.num_layers - 1)
        output, h_n, c_n = lstm_op(arguments, dropout, seeds)
        if packed is not None:
            output = _packed_rows(output, lengths)
    return output, (h_n, c_n.to((c_0 if hx is None else hx[1]).dtype))


def _padded(packed: PackedSequence) -> tuple[Tensor, Tensor]:
    """As `pad_packed_sequence`, which fails under `torch.func`."""
    if not is_transformed():
        return pad_packed_sequence(packed)
    sizes = packed.batch_sizes[:, None]
    items = torch.arange(int(sizes[0]), device="cpu")
    rows = (sizes.cumsum(0) - sizes + items) * (items < sizes)  # The padding is never read.
    return packed.data[rows], (items < sizes).sum(0)


def _packed_rows(padded: Tensor, lengths: Tensor) -> Tensor:
    if not is_transformed():
        return pack_padded_sequence(padded, lengths).data
    return padded[torch.arange(len(padded), device="cpu")[:, None] < lengths]


def _zero_state(input: Tensor, weights: list[Tensor], slots: int, cell_type: torch.dtype) -> State:
    # Weights that have no such shape are refused by the op, before it looks at the state.
    gates, outputs = weights[1].shape if len(weights) > 1 and weights[1].dim() == 2 else (0, 0)
    return (
        input.new_zeros(slots, input.shape[1], outputs),
        input.new_zeros(slots, input.shape[1], gates // 4, dtype=cell_type),
    )
