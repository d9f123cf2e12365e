"""nn.LSTM, the drop-in for torch.nn.LSTM."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.cases.lstm import drop_in
from tests.support.data import normal
from tests.support.errors import refused
from tests.support.tolerance import assert_identical, same_bits
from torch_ext import nn

OPTIONS = [
    {},
    {"bias": False, "num_layers": 2},
    {"batch_first": True, "bidirectional": True},
    {"proj_size": 5, "num_layers": 2, "bidirectional": True},
]
each_option = pytest.mark.parametrize("options", OPTIONS)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")


@each_option
def test_parameters_and_initialisation(options):
    layers = []
    for cls in (nn.LSTM, torch.nn.LSTM):
        torch.manual_seed(1)
        layers.append(cls(6, 8, **options))
    ours, theirs = layers
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_identical(ours.state_dict(), theirs.state_dict())
    assert isinstance(ours, torch.nn.LSTM)


@each_option
@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("shape", [(3, 3, 6), (4, 6)], ids=["batched", "unbatched"])
def test_results(device, options, state, shape):
    drop_in(torch.float32, shape, shape[1:-1] if state else None, **options).check(device)


@each_option
@pytest.mark.parametrize("lengths", [(4, 3, 1), (2, 3, 2)], ids=["sorted", "unsorted"])
def test_packed_sequence(device, options, lengths):
    def feed(layer, input, hx):
        packed = pack_padded_sequence(input, lengths, enforce_sorted=lengths[0] == 4)
        output, state = layer(packed, hx)
        assert torch.equal(output.batch_sizes, packed.batch_sizes)
        return output.data, pad_packed_sequence(output)[0], state

    drop_in(torch.float32, (4, 3, 6), (3,), feed=feed, **options).check(device)


@pytest.mark.parametrize("batch_first", [False, True])
def test_lengths_give_what_packing_gives(device, batch_first):
    lengths = [2, 3, 1]

    def through_packing(layer, input, hx):
        packed = pack_padded_sequence(input, lengths, batch_first, enforce_sorted=False)
        output, state = layer(packed, hx)
        return pad_packed_sequence(output, batch_first, total_length=4)[0], state

    def build(feed):
        shape = (3, 4, 6) if batch_first else (4, 3, 6)
        options = {"num_layers": 2, "bidirectional": True, "batch_first": batch_first}
        return drop_in(torch.float32, shape, (3,), feed=feed, **options)

    with_lengths = build(lambda layer, input, hx: layer(input, hx, lengths=lengths))
    build(through_packing).but(ours=with_lengths.ours).check(device)


def test_backward_works_in_eval_mode(device):
    drop_in(torch.float32, (4, 3, 6), training=False, num_layers=2, dropout=0.5).check(device)


def test_training_mode_drops_between_layers(device):
    drop_in(torch.float32, (4, 3, 6), num_layers=2, dropout=1.0).check(device)


def test_moved_copied_and_replaced_weights_are_used(device):
    layer = copy.deepcopy(nn.LSTM(6, 8).to(device).double())
    layer.weight_hh_l0 = torch.nn.Parameter(torch.randn_like(layer.weight_hh_l0))
    rebuilt = nn.LSTM(6, 8, device=device, dtype=torch.float64)
    rebuilt.load_state_dict(layer.state_dict())
    input = normal(4, 3, 6, dtype=torch.float64).to(device)
    assert same_bits(layer(input)[0], rebuilt(input)[0])


def test_lengths_with_a_packed_sequence_are_refused():
    packed = pack_padded_sequence(normal(4, 2, 6), [4, 2])
    with refused("lengths", "PackedSequence"):
        nn.LSTM(6, 8)(packed, lengths=[4, 2])


@pytest.mark.parametrize("batch", [1, 5])
def test_state_of_another_batch_is_refused_with_a_packed_sequence(batch):
    packed = pack_padded_sequence(normal(4, 2, 6), [2, 4], enforce_sorted=False)
    with refused("h_0", batch):
        nn.LSTM(6, 8)(packed, normal(2, 1, batch, 8).unbind())
