"""SwiGLU."""

import math

import pytest
import torch

from tests.cases import swiglu
from tests.support import layouts
from tests.support.data import (
    ROW_WIDTHS,
    each_float_type,
    each_half_type,
    half_and_single,
    normal,
)
from tests.support.errors import refused
from tests.support.observe import allocated_bytes, recorded
from tests.support.tolerance import largest, same_bits
from torch_ext import functional, nn, raw

FORWARDS = {
    "functional": lambda input, gate, out: functional.swiglu(input, gate=gate, out=out),
    "raw": lambda input, gate, out: raw.swiglu_forward(input, gate, out=out),
}
each_forward = pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS.keys())


@each_float_type
@pytest.mark.parametrize("width", ROW_WIDTHS)
def test_packed_rows_of_any_width(device, dtype, width):
    swiglu.packed(dtype, 1, width=width).check(device)


@half_and_single
@pytest.mark.parametrize("shape", [(), (1,), (4099,), (43, 1), (2, 3, 2, 3, 2, 3, 2, 5)])
def test_any_rank(device, dtype, shape):
    case = swiglu.functional_call(dtype, shape=shape)
    case.check(device)
    case.check(device, {"gate": layouts.column_major})


def test_gate_must_be_named():
    with pytest.raises(TypeError):
        functional.swiglu(normal(4), normal(4))


def test_module_applies_the_packed_form(device):
    swiglu.packed(torch.float32).but(ours=nn.SwiGLU()).check(device)


@each_half_type
def test_results_are_rounded_once(device, dtype):
    case = swiglu.functional_call(dtype, shape=(4096,))
    exact, _ = case.references(device)
    for name, result in case.check(device).items():
        # A second rounding would change a quarter of them.
        assert (result != exact[name].to(dtype)).float().mean() < 0.01, name


@each_forward
@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((13, 4), (10, 1)),
        ((13, 4, 4), (20, 4, 1)),
        ((16, 5632), (13312, 1)),
        ((4, 4, 5632), (45056, 5632, 1)),
        ((5, 43), (96, 2)),
    ],
)
def test_memory_between_the_rows_of_out_is_untouched(device, forward, shape, strides):
    storages = [normal(shape[0] * strides[0], dtype=torch.float16) for _ in range(3)]
    placed = [storage.to(device, copy=True) for storage in storages]
    input, gate, out = (storage.as_strided(shape, strides) for storage in placed)
    assert forward(input, gate, out) is out

    dense = forward(input.contiguous(), gate.contiguous(), None)
    storages[2].as_strided(shape, strides).copy_(dense)
    assert all(map(same_bits, placed, storages))


@each_forward
@pytest.mark.parametrize("target", ["input", "gate"])
@pytest.mark.parametrize("layout", [layouts.contiguous, layouts.odd_pitch])
def test_out_may_be_an_input(device, forward, target, layout):
    operands = swiglu.functional_call(torch.float16, width=43).place(device, layout)
    expected = forward(operands["input"], operands["gate"], None)
    forward(operands["input"], operands["gate"], operands[target])
    assert same_bits(operands[target], expected)


@each_forward
@pytest.mark.parametrize("strides", [(0, 1), (4, 0), (2, 1), (1, 1)])
def test_out_that_overlaps_itself_is_refused(device, forward, strides):
    ones, storage = torch.ones(3, 4, device=device), torch.zeros(12, device=device)
    with refused("out", r"overlap\w*"):
        forward(ones, ones, storage.as_strided((3, 4), strides))
    assert not storage.any()


@each_forward
def test_out_that_partly_overlaps_an_input_is_refused(device, forward):
    storage = torch.ones(13, device=device)
    with refused("out", r"overlap\w*"):
        forward(storage[:12], torch.ones(12, device=device), storage[1:])
    assert (storage == 1).all()


@pytest.mark.parametrize("name", ["input", "gate", "out"])
def test_out_is_refused_when_a_gradient_is_needed(device, name):
    operands = swiglu.into_out(torch.float32).place(device)
    operands[name].requires_grad_()
    with refused("out", r"grad\w*"):
        functional.swiglu(**operands)
    assert operands["out"].isnan().all()
    with torch.no_grad():
        assert functional.swiglu(**operands).isfinite().all()


@each_forward
def test_autograd_notices_a_saved_tensor_written_as_out(device, forward):
    out = torch.ones(8, device=device)
    loss = (torch.ones(8, device=device, requires_grad=True) * out).sum()
    forward(out, out, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_float_type
def test_one_tensor_as_input_and_gate(device, dtype):
    def on_exponential(op):
        def call(x):
            a = x.exp()  # Its backward reads `a`, so it shows whether that was overwritten.
            return op(a, gate=a)

        return call

    swiglu.packed(dtype).with_inputs(x=normal(3, 43, dtype=dtype, std=0.5)).but(
        ours=on_exponential(functional.swiglu), reference=on_exponential(swiglu.reference)
    ).check(device)


@each_float_type
@pytest.mark.parametrize("size", [20, 100, 1000, 1e4, "largest"])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_gates(device, dtype, size, sign):
    size = torch.finfo(dtype).max / 4 if size == "largest" else size
    bounded = {name: torch.rand(19).to(dtype) for name in ("input", "grad_output0")}
    gate = torch.full([19], sign * size, dtype=dtype)
    case = swiglu.functional_call(dtype).with_inputs(gate=gate, **bounded)
    tail = size * math.exp(-size)
    if sign == 1:
        # PyTorch's silu takes 1 - sigmoid, which costs its gradient up to 10 eps here.
        case.but(reference=lambda input, gate: input * gate / (1 + (-gate).exp())).check(device)
    elif tail >= torch.finfo(dtype).tiny:
        case.check(device)
    else:  # The results are subnormal or zero, and have no digits to judge.
        assert all(largest(result) <= 2 * tail for result in case.run(case.place(device)).values())


@each_float_type
@pytest.mark.parametrize("name", ["input", "gate"])
def test_nan_reaches_its_own_element_only(device, dtype, name):
    case = swiglu.functional_call(dtype, shape=(43,))
    case.inputs[name][[3, 42]] = torch.nan
    results = case.run(case.place(device))
    for result in ("output0", "grad_gate"):
        assert results[result].isnan().nonzero().flatten().tolist() == [3, 42]


def test_shapes_do_not_broadcast(device):
    with refused("gate", "3, 4", "1, 4"):
        functional.swiglu(torch.ones(3, 4, device=device), gate=torch.ones(1, 4, device=device))


def test_packed_width_must_be_even(device):
    with refused("x", "even", 7):
        functional.swiglu_packed(torch.ones(3, 7, device=device))
    with refused("x"):
        functional.swiglu_packed(torch.ones((), device=device))


@pytest.mark.parametrize("layout", [layouts.contiguous, *layouts.STRIDED])
@pytest.mark.parametrize(
    ("op", "launches"), [(swiglu.functional_call, 2), (swiglu.packed, 2), (swiglu.into_out, 1)]
)
def test_each_pass_is_one_launch_and_no_copy(simulator, op, launches, layout):
    run = recorded(simulator, op(torch.float16), layout)
    assert (len(run.kernels), list(run.aten_calls)) == (launches, [])


@half_and_single
@pytest.mark.parametrize("layout", [layouts.contiguous, layouts.every_second_column])
@pytest.mark.parametrize("op", [swiglu.functional_call, swiglu.packed])
def test_only_the_results_are_allocated(op, dtype, layout):
    case = op(dtype)
    operands = case.place("cpu", layout)
    results = sum(result.nbytes for result in case.step(operands).values())
    assert allocated_bytes(lambda: case.step(operands)) == results


@pytest.mark.usefixtures("large")
def test_more_than_two_billion_elements(gpu):
    x = torch.randn(58255, 36864, dtype=torch.bfloat16, device=gpu, requires_grad=True)
    out = functional.swiglu_packed(x)
    out.backward(out.detach())
    last = swiglu.packed(torch.bfloat16, width=18432).with_inputs(
        x=x[-3:].detach().cpu(), grad_output0=out[-3:].detach().cpu()
    )
    last.verify({"output0": out[-3:].detach().cpu(), "grad_x": x.grad[-3:].cpu()}, gpu)
