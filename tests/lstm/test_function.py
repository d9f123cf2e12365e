"""The LSTM as a function, and its entry points in Paddle's convention."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.cases import lstm
from tests.support.data import each_float_type, each_half_type, half_and_single, normal
from tests.support.errors import refused
from tests.support.observe import allocated_bytes
from tests.support.tolerance import assert_identical, same_bits
from torch_ext import functional, raw

each_entry = pytest.mark.parametrize("op", [lstm.functional_call, lstm.raw_pair])


@each_entry
@half_and_single
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("ragged", [False, True])
def test_layers_directions_and_lengths(device, op, dtype, layers, directions, ragged):
    op(dtype, 5, layers=layers, directions=directions, ragged=ragged).check(device)


@half_and_single
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("projection", [0, 5])
@pytest.mark.parametrize("state", [False, True])
def test_biases_projections_and_state_are_optional(device, dtype, bias, projection, state):
    options = {"bias": bias, "projection": projection, "state": state}
    lstm.functional_call(dtype, layers=2, directions=2, ragged=True, **options).check(device)


@each_float_type
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 1, "steps": 1, "features": 1, "width": 1},
        {"steps": 43, "width": 6, "ragged": True},
        {"batch": 50, "steps": 2, "width": 43, "ragged": True},
    ],
)
def test_odd_sizes(device, dtype, sizes):
    lstm.functional_call(dtype, directions=2, **sizes).check(device)


@each_float_type
def test_saturated_gates(device, dtype):
    case = lstm.functional_call(dtype)
    case.inputs["bias_ih_l0"] *= 1000
    case.inputs["c_0"] *= 100
    case.check(device)


def test_batch_first(device):
    case = lstm.functional_call(torch.float32, ragged=True, state=False)

    def ours(input, lengths, **weights):
        given = (input.transpose(0, 1), None, list(weights.values()), lengths)
        output, state = functional.lstm(*given, batch_first=True)
        return output.transpose(0, 1), state

    case.but(ours=ours).check(device)


@each_entry
@pytest.mark.parametrize("form", ["int32", "int64", "int32 on host", "int64 on host", "list"])
def test_lengths_in_every_form(device, op, form):
    lengths = torch.tensor([0, 3, 2], dtype=torch.int32 if "32" in form else torch.int64)
    case = op(torch.float32, directions=2).with_inputs(lengths=lengths)
    if form == "list":
        given = case.ours
        case = case.but(ours=lambda lengths, **rest: given(lengths=[0, 3, 2], **rest))
    results = case.but(on_host=("lengths",) if "host" in form else ()).check(device)
    assert results["output0"].any(-1).sum(0).tolist() == [0, 3, 2]
    assert len(results["output0"]) == 4


@each_float_type
@pytest.mark.parametrize("projection", [0, 5])
def test_length_zero_passes_the_state_and_its_gradient_through(device, dtype, projection):
    case = lstm.functional_call(dtype, layers=2, directions=2, projection=projection)
    case = case.with_inputs(lengths=torch.tensor([0, 3, 2]))
    found = case.operands | case.check(device)
    for result, source in [
        ("output1", "h_0"),
        ("output2", "c_0"),
        ("grad_h_0", "grad_output1"),
        ("grad_c_0", "grad_output2"),
    ]:
        assert torch.equal(found[result][:, 0], found[source][:, 0]), result


@half_and_single
@pytest.mark.parametrize(
    "op",
    [lstm.functional_call, partial(lstm.functional_call, projection=5), lstm.raw_pair],
    ids=["functional", "projected", "raw"],
)
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_padding_reaches_nothing(device, dtype, op, junk):
    case = op(dtype, layers=2, directions=2, ragged=True)
    padding = torch.arange(4)[:, None] >= case.inputs["lengths"]
    operands = case.place(device)
    for name in ("input", "grad_output0"):
        operands[name].masked_fill_(padding[..., None].to(device), junk)
    results = case.run(operands)
    case.verify(results, device)
    assert not results["output0"][padding].any()
    assert not results["grad_input"][padding].any()


@each_half_type
def test_cell_state_is_carried_in_fp32(device, dtype):
    case = lstm.functional_call(dtype, steps=64)
    inputs = {name: torch.zeros_like(tensor) for name, tensor in case.inputs.items()}
    # Each step adds an eighth of c's spacing, which rounding at every step would lose.
    increment = 256 * torch.finfo(dtype).eps / 8
    inputs["bias_ih_l0"][:16] = 30
    inputs["bias_ih_l0"][16:24] = torch.tensor(increment).atanh()
    inputs["c_0"] += 256
    _, (_, c_n) = case.but(inputs=inputs).call(device)
    assert (c_n == 256 + 64 * increment).all()


@each_half_type
@each_entry
def test_c_n_has_the_type_of_c_0(device, dtype, op):
    results = op(dtype, ragged=True).with_inputs(c_0=normal(1, 3, 8)).check(device)
    assert results["output2"].dtype == results["grad_c_0"].dtype == torch.float32


def test_65536_steps():
    """On a GPU, test_every_op.py has this case, as that many steps are beyond a grid."""
    lstm.long_sequence(torch.float32, 65536).check("cpu")


def test_stream_fed_in_chunks(device):
    case = lstm.functional_call(torch.bfloat16, layers=2, steps=12)
    case = case.with_inputs(c_0=normal(2, 3, 8))

    def in_chunks(input, h_0, c_0, **weights):
        outputs = []
        for chunk in input.split([5, 1, 6]):
            output, (h_0, c_0) = case.ours(chunk, h_0, c_0, **weights)
            outputs.append(output)
        return torch.cat(outputs), (h_0, c_0)

    chunked = case.but(ours=in_chunks).check(device)
    torch.testing.assert_close(chunked["output2"], case.check(device)["output2"])


@each_entry
def test_one_layer_has_no_dropout(device, op):
    op(torch.float32, p=0.5).but(recover_masks=None).check(device)


def test_each_layer_has_its_own_dropout_mask(device):
    case = lstm.functional_call(torch.float32, 16, layers=3, steps=8, width=32, p=0.5)
    kept = lstm.surviving(case, device).float()
    assert kept.mean().item() == pytest.approx(0.25, abs=0.03)
    assert not torch.equal(kept[0], kept[1])


def test_eval_mode_has_gradients_without_dropout(device):
    lstm.functional_call(torch.float32, layers=2, p=0.5, training=False).check(device)
    lstm.raw_pair(torch.float32, layers=2, p=0.5, is_test=True).check(device)


@pytest.mark.parametrize("used", range(3))
def test_loss_on_one_result_only(device, used):
    def only_one(op):
        return lambda **inputs: tree_leaves(op(**inputs))[used]

    case = lstm.functional_call(torch.float32, layers=2, directions=2, ragged=True)
    case.but(ours=only_one(case.ours), reference=only_one(case.reference)).check(device)


def test_weights_are_used_where_they_lie():
    case = lstm.functional_call(torch.float32, 1, steps=2, features=128, width=128, directions=2)
    allocated = allocated_bytes(lambda: case.ours(**case.inputs))
    assert allocated < case.inputs["weight_hh_l0"].nbytes


def test_raw_defaults_and_backward_leaves_reserve_intact(device):
    input, h_0, c_0, *weights = lstm.raw_pair(torch.float32).place(device).values()
    *weights, out_grad, h_grad, c_grad = weights
    out, state, reserve = raw.lstm_forward(input, (h_0, c_0), weights)
    assert same_bits(state[0][0], out[-1])

    def backward():
        given = (input, (h_0, c_0), weights, None, out, reserve, out_grad, (h_grad, c_grad))
        return dict(enumerate(tree_leaves(raw.lstm_backward(*given))))

    assert_identical(backward(), backward())


def test_raw_backward_refuses_another_calls_reserve(device):
    input, h_0, c_0, *weights = (t.to(device) for t in lstm.raw_pair(torch.float32).inputs.values())
    out, state, _ = raw.lstm_forward(input, (h_0, c_0), weights)
    _, _, shorter = raw.lstm_forward(input[:2], (h_0, c_0), weights)
    with refused("reserve"):
        raw.lstm_backward(input, (h_0, c_0), weights, None, out, shorter, out, state)


@each_entry
@pytest.mark.parametrize("length", [-1, 5])
def test_lengths_on_the_host_must_be_in_range(device, op, length):
    case = op(torch.float32).with_inputs(lengths=torch.tensor([2, length, 4]))
    with refused("lengths|sequence_length", 4, length):
        case.but(on_host=("lengths",)).call(device)


@each_entry
def test_number_of_weights_must_fit_the_layers(device, op):
    case = op(torch.float32, layers=2)
    del case.inputs["bias_hh_l1"]
    with refused("weights|weight_list", 7):
        case.call(device)


def test_there_must_be_a_layer(device):
    with refused("num_layers", 0):
        functional.lstm(torch.zeros(4, 3, 6, device=device), None, [], num_layers=0)
