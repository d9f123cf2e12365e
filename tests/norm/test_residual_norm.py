"""The residual norms: each kernel's rows and types, and agreement with PyTorch's three calls."""

import itertools
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from tests.cases import attention, each, residual_norm
from tests.support import layouts
from tests.support.case import DROPOUT_SEED
from tests.support.data import (
    FLOAT_TYPES,
    MANY_ROWS,
    ROW_WIDTHS,
    each_float_type,
    each_half_type,
    half_and_single,
    normal,
)
from tests.support.errors import refused
from tests.support.observe import allocated_bytes, recorded, saved_for_backward
from tests.support.tolerance import assert_identical, assert_within_tolerance
from torch_ext import functional

# PyTorch's rms_norm warns of a weight in another type than its input.
pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")

each_norm = each({"layer": residual_norm.layer_norm, "rms": residual_norm.rms_norm})
each_prenorm = pytest.mark.parametrize("prenorm", [False, True])
HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32


def check_each_in_its_own_type(case, device, layout=layouts.contiguous):
    """So an fp32 result fails if it passed through 16 bits, where PyTorch's did not."""
    results = case.run(case.place(device, layout))
    exact, plain = case.references(device)
    for name, result in results.items():
        assert result.dtype == plain[name].dtype, name
        judged = ({name: found[name]} for found in (results, exact, plain))
        assert_within_tolerance(*judged, result.dtype)


def with_pytorchs_calls(case):
    """The same case, with dropout, add and the norm from PyTorch in the place of ours."""
    options = case.ours.keywords
    is_layer_norm = case.ours.func is functional.dropout_add_layer_norm

    def three_calls(input, residual, **weights):
        total = residual + F.dropout(input, options["p"])
        norm = F.layer_norm if is_layer_norm else F.rms_norm
        out = norm(total, total.shape[-1:], **weights, eps=options["eps"])
        return (out, total) if options["prenorm"] else out

    return case.but(ours=three_calls)


def under_autocast(case, device, enabled=True):
    return case.but(ours=torch.autocast(device, BFLOAT, enabled)(case.ours))


@pytest.mark.sanitizer
@each_norm
@each_float_type
@pytest.mark.parametrize("width", [*ROW_WIDTHS[1:], 4104, 8200])
def test_rows_of_any_width(device, op, dtype, width):
    op(dtype, leading=(3,), width=width, p=0.25, prenorm=True).check(device)


@each_float_type
def test_a_layer_norm_of_one_element_passes_back_exact_zeros(device, dtype):
    case = residual_norm.layer_norm(dtype, width=1, p=0.25)
    results = case.run(case.place(device))
    assert torch.equal(results["output0"], case.inputs["bias"].expand(3, 5, 1))
    assert not any(results[f"grad_{name}"].any() for name in ("input", "residual", "weight"))


@pytest.mark.parametrize(
    ("op", "dtype", "p"),
    [(residual_norm.layer_norm, HALF, 0.25), (residual_norm.rms_norm, FLOAT, 0.0)],
)
@pytest.mark.parametrize(("rows", "width"), MANY_ROWS)
def test_many_rows(device, op, dtype, p, rows, width):
    op(dtype, leading=(rows,), width=width, p=p, prenorm=True).check(device)


@each_norm
@pytest.mark.parametrize("types", [(FLOAT, FLOAT), (BFLOAT, BFLOAT), (BFLOAT, FLOAT), (HALF, HALF)])
@pytest.mark.parametrize("layout", [layouts.contiguous, layouts.sliced, layouts.transposed_batch])
def test_batches_of_short_rows_on_the_cpu(op, types, layout):
    """Without dropout, contiguous rows are added as one. The last batch is not full."""
    case = op(types[0], 15, width=43, residual_type=types[1], weight_type=types[1])
    check_each_in_its_own_type(case, "cpu", layout)


@each_norm
def test_a_single_row_without_a_batch_dimension(device, op):
    op(FLOAT, leading=(), p=0.25).check(device)


@each_norm
@half_and_single
def test_rows_of_no_elements(device, op, dtype):
    op(dtype, width=0, p=0.25, prenorm=True).check(device)


@pytest.mark.sanitizer
@each_norm
@pytest.mark.parametrize("types", list(itertools.permutations([HALF, BFLOAT, FLOAT], 2)))
@pytest.mark.parametrize(("width", "p"), [(40, 0.0), (43, 0.5), (8203, 0.5)])
def test_an_input_and_a_residual_of_different_types(device, op, types, width, p):
    """Dropout at p = 0.5 is exact in 16 bits, so the fp32 results are held to fp32's precision."""
    sizes = {"leading": (3,), "width": width}
    case = op(types[0], **sizes, residual_type=types[1], weight_type=FLOAT, p=p, prenorm=True)
    check_each_in_its_own_type(case, device)


@pytest.mark.parametrize("layout", layouts.STRIDED)
def test_mixed_types_with_any_strides(device, layout):
    case = residual_norm.layer_norm(BFLOAT, residual_type=FLOAT, p=0.5, prenorm=True)
    check_each_in_its_own_type(case, device, layout)


@each_norm
@pytest.mark.parametrize("types", [(HALF, HALF), (HALF, FLOAT), (torch.float64, BFLOAT)])
@pytest.mark.parametrize("weight_type", FLOAT_TYPES)
def test_weights_of_any_float_type(device, op, types, weight_type):
    case = op(types[0], width=43, residual_type=types[1], weight_type=weight_type)
    coarsest = max(*types, weight_type, key=lambda type: torch.finfo(type).eps)
    case.but(dtype=coarsest).check(device)


@half_and_single
@pytest.mark.parametrize(
    ("op", "absent"),
    [
        (residual_norm.layer_norm, ["weight"]),
        (residual_norm.layer_norm, ["bias"]),
        (residual_norm.layer_norm, ["weight", "bias"]),
        (residual_norm.rms_norm, ["weight"]),
    ],
)
@pytest.mark.parametrize("width", [40, 8203])
def test_absent_weights(device, dtype, op, absent, width):
    op(dtype, leading=(3,), width=width, absent=absent, p=0.25).check(device)


@each_norm
@each_half_type
@pytest.mark.parametrize("layout", [layouts.misaligned, layouts.odd_pitch])
def test_one_operand_is_enough_to_need_another_kernel(accelerator, op, dtype, layout):
    case = op(dtype, p=0.25, prenorm=True)
    for name in case.operands:
        case.check(accelerator, {name: layout})


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({}, r"half.*RowKind\)1"),
        ({"weight_type": FLOAT}, r"half.*RowKind\)1"),
        ({"width": 43}, r"half.*RowKind\)0"),
        ({"residual_type": FLOAT, "weight_type": FLOAT}, "<float"),
        ({"residual_type": FLOAT}, "<float"),
    ],
)
@each_norm
def test_each_pass_is_one_kernel(simulator, op, options, kernel):
    case = op(HALF, p=0.25, prenorm=True, **options)
    run = recorded(simulator, case.but(constants=("weight", "bias")))
    assert len(run.kernels) == 2
    for name, which in zip(run.kernels, ["forward", "backward"], strict=True):
        assert re.search(f"residual_norm_{which}.*{kernel}", name)
    assert len(run.aten_calls) == 1, run.aten_calls  # It draws the seed.


def test_a_large_mean_does_not_cancel(device):
    case = residual_norm.layer_norm(FLOAT, width=264)
    case.with_inputs(residual=3000 + case.inputs["residual"]).check(device)


@each_norm
@each_half_type
def test_the_norm_is_that_of_the_rounded_total(device, op, dtype):
    """Backward sees only that total. Here the input is too small to change it."""
    case = op(dtype, prenorm=True)
    residual = (2.5 + torch.rand(3, 5, 40)).to(dtype)
    case = case.with_inputs(residual=residual, input=torch.zeros_like(residual))
    tiny = normal(3, 5, 40).clamp(-1, 1).to(dtype) * torch.finfo(dtype).eps * 0.9
    assert_identical(
        case.run(case.place(device)), case.run(case.place(device) | {"input": tiny.to(device)})
    )


@each_norm
@half_and_single
def test_nan_stays_in_its_row_even_if_it_is_dropped(device, op, dtype):
    case = op(dtype, p=1.0)
    case.inputs["input"][1, 2, 7] = torch.nan
    is_nan = case.call(device).cpu().isnan()
    assert is_nan[1, 2].all()
    assert is_nan.sum() == 40


@each_norm
@pytest.mark.parametrize("used", [0, 1], ids=["norm", "total"])
@pytest.mark.parametrize("dtype", [BFLOAT, FLOAT])
def test_only_one_result_of_a_prenorm_is_used(device, op, used, dtype):
    case = op(dtype, p=0.25, prenorm=True)

    def pick(function):
        return lambda **arguments: function(**arguments)[used]

    picked = case.but(ours=pick(case.ours), reference=pick(case.reference))
    picked.but(constants=("weight", "bias") * used).check(device)


def test_an_unused_norm_does_not_spoil_the_totals_gradient(device):
    x = torch.tensor([[1.0, torch.inf]], device=device, requires_grad=True)
    weight = torch.ones(2, device=device, requires_grad=True)
    functional.dropout_add_layer_norm(x, x, weight, weight, prenorm=True)[1].sum().backward()
    assert (x.grad.tolist(), weight.grad) == ([[2, 2]], None)


@each_norm
def test_eval_mode_drops_nothing(device, op):
    op(FLOAT, p=0.5, training=False).check(device)


@each_norm
@pytest.mark.parametrize("types", [(BFLOAT, BFLOAT), (HALF, HALF), (BFLOAT, FLOAT)])
@pytest.mark.parametrize("width", [40, 16392])
@pytest.mark.parametrize("autocasts", [False, True])
def test_inference_gives_the_same_bits(device, op, types, width, autocasts):
    """There the total passes through the result's memory, or stays in registers."""
    case = op(types[0], leading=(3,), width=width, residual_type=types[1], p=0.25)
    case = under_autocast(case, device, autocasts)
    outputs = []
    for arguments in (case.arguments, dict):
        inputs = {name: tensor.to(device) for name, tensor in case.inputs.items()}
        torch.manual_seed(DROPOUT_SEED)
        outputs.append({"out": case.ours(**arguments(inputs)).cpu()})
    assert_identical(*outputs)


@each_norm
def test_inference_allocates_no_total(op):
    case = op(FLOAT, width=1024)
    assert allocated_bytes(lambda: case.ours(**case.inputs)) < 1.1 * case.inputs["input"].nbytes


@each_norm
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("types", list(itertools.product(FLOAT_TYPES, repeat=2)))
def test_types_are_those_of_pytorchs_calls(device, op, autocasts, types):
    weight_type = torch.promote_types(torch.promote_types(*types), FLOAT)
    case = op(types[0], residual_type=types[1], weight_type=weight_type, prenorm=True)
    ours, theirs = (
        [result.dtype for result in under_autocast(calls, device, autocasts).call(device)]
        # On `sim`, PyTorch's rms_norm is composed as on the CPU, and not fused as on a GPU.
        for calls in (case, with_pytorchs_calls(case))
    )
    assert ours == theirs


@pytest.mark.sanitizer
@each_half_type
@pytest.mark.parametrize("weight_type", [None, FLOAT])
@pytest.mark.parametrize(("width", "p"), [(40, 0.0), (8203, 0.5)])
def test_a_gpus_autocast_gives_an_fp32_norm_of_a_16_bit_total(
    accelerator, dtype, weight_type, width, p
):
    sizes = {"leading": (3,), "width": width}
    case = residual_norm.layer_norm(dtype, **sizes, weight_type=weight_type, p=p, prenorm=True)

    def reference(input, residual, weight, bias, keep=None):
        total = case.reference(input, residual, keep=keep)[1]
        wide = (t.to(torch.promote_types(t.dtype, FLOAT)) for t in (total, weight, bias))
        return F.layer_norm(next(wide), [width], *wide, residual_norm.EPS), total

    widened = under_autocast(case, accelerator).but(reference=reference)
    check_each_in_its_own_type(widened, accelerator)
    torch.manual_seed(DROPOUT_SEED)
    out, total = (result.cpu() for result in widened.call(accelerator))
    weights = (case.inputs[name].float() for name in ("weight", "bias"))
    expected = F.layer_norm(total.float(), [width], *weights, residual_norm.EPS)
    torch.testing.assert_close(out, expected)


@each_float_type
def test_the_default_eps_of_rms_norm_is_pytorchs(device, dtype):
    x = torch.full((2, 8), torch.finfo(torch.promote_types(dtype, FLOAT)).eps ** 0.5, dtype=dtype)
    out = functional.dropout_add_rms_norm(x.to(device), x.to(device), None)
    torch.testing.assert_close(out.cpu(), F.rms_norm(x + x, [8]))


TYPES_AND_AUTOCAST = pytest.mark.parametrize(
    ("dtype", "residual_type", "autocasts"),
    [(FLOAT, FLOAT, False), (BFLOAT, BFLOAT, False), (BFLOAT, BFLOAT, True), (BFLOAT, FLOAT, True)],
)


@each_norm
@each_prenorm
@TYPES_AND_AUTOCAST
@pytest.mark.parametrize("p", [0.0, 0.1])
def test_no_more_is_saved_than_by_pytorchs_calls(
    device, op, prenorm, dtype, residual_type, autocasts, p
):
    types = {"residual_type": residual_type, "weight_type": residual_type}
    case = op(dtype, leading=(100,), **types, p=p, prenorm=prenorm)

    def saved_bytes(calls):
        saved = saved_for_backward(under_autocast(calls, device, autocasts), device)
        return sum({t.untyped_storage().data_ptr(): t.nbytes for t in saved}.values())

    # PyTorch's layer norm on the CPU keeps the two statistics of each row in 16 bits.
    slack = 4 * 100 if (op, residual_type, p) == (residual_norm.layer_norm, BFLOAT, 0) else 0
    assert saved_bytes(case) <= saved_bytes(with_pytorchs_calls(case)) + slack


@each_norm
@TYPES_AND_AUTOCAST
@pytest.mark.parametrize("changed", ["input", "residual", "out", "total"])
def test_what_pytorch_lets_the_caller_change_in_place(
    device, op, dtype, residual_type, autocasts, changed
):
    case = op(dtype, residual_type=residual_type, weight_type=residual_type, prenorm=True)

    def gradients(calls, multiply):
        leaves = case.arguments(case.place(device))
        tensors = {name: leaves[name].clone() for name in ("input", "residual")}
        results = under_autocast(calls, device, autocasts).ours(**leaves | tensors)
        tensors |= zip(("out", "total"), results, strict=True)
        tensors[changed] = multiply(tensors[changed], 2)
        loss = sum(tensors[name].float().square().sum() for name in ("out", "total"))
        return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))

    is_composed = device == "cpu" and op is residual_norm.rms_norm
    has_fp32_norm = under_autocast(case, device, autocasts).call(device)[0].dtype == FLOAT
    if changed == "total" and not (residual_type == BFLOAT and (is_composed or has_fp32_norm)):
        # On `sim`, PyTorch's rms_norm is composed as on the CPU, and not fused as on a GPU.
        for calls in (case, with_pytorchs_calls(case))[: 1 if device == "sim" else 2]:
            with pytest.raises(RuntimeError, match="inplace"):
                gradients(calls, torch.Tensor.mul_)
        return
    gradients(with_pytorchs_calls(case), torch.Tensor.mul_)
    assert_identical(gradients(case, torch.Tensor.mul_), gradients(case, torch.mul))


def test_a_16_bit_total_beside_an_fp32_weight_may_change_in_place(device):
    """On every device, PyTorch's rms_norm of mixed types works on a copy."""
    case = residual_norm.rms_norm(BFLOAT, weight_type=FLOAT, prenorm=True)

    def clearing_total(**arguments):
        out, total = case.ours(**arguments)
        total.zero_()
        return out

    case.but(ours=clearing_total, reference=lambda **given: case.reference(**given)[0]).check(
        device
    )


def test_a_second_derivative_through_a_copied_total():
    """The CPU's 16-bit RMSNorm returns another total than it saves."""
    case = residual_norm.rms_norm(HALF, prenorm=True)

    def penalty_gradient(function, dtype):
        leaves = {name: tensor.to(dtype).requires_grad_() for name, tensor in case.inputs.items()}
        loss = sum(result.sin().sum() for result in tree_leaves(function(**leaves)))
        (slope,) = torch.autograd.grad(loss, leaves["input"], create_graph=True)
        found = torch.autograd.grad(slope.square().sum(), list(leaves.values()))
        return dict(zip(leaves, found, strict=True))

    exact, plain = (penalty_gradient(case.reference, dtype) for dtype in (torch.float64, HALF))
    assert_within_tolerance(penalty_gradient(case.ours, HALF), exact, plain, HALF)


@pytest.mark.parametrize(
    "types", [(FLOAT, FLOAT), (HALF, FLOAT), (torch.float64, FLOAT), (FLOAT, torch.float64)]
)
def test_the_norm_add_block_under_autocast_takes_a_residual_of_any_type(device, types):
    case = attention.module(BFLOAT, norm_add=True)
    operands = case.place(device)
    operands |= {name: operands[name].to(types[1]) for name in case.variables}
    operands |= {name: operands[name].to(types[0]) for name in ("x", "grad_output0")}
    results = under_autocast(case, device).run(operands)
    assert results["output0"].dtype == types[0]
    case.verify(results, device, same_types=False)


@each_norm
def test_bad_input(device, op):
    case = op(FLOAT)
    name = case.ours.func.__name__
    call = partial(case.ours, **{key: tensor.to(device) for key, tensor in case.inputs.items()})
    scalar = torch.ones((), device=device)
    with refused(name, "input", "1 dimension", 0):
        call(input=scalar, residual=scalar)
    with refused(name, "residual", r"\[3, 5, 40\]", r"\[1, 5, 40\]"):
        call(residual=scalar.expand(1, 5, 40))
    with refused(name, "residual", "None"):
        call(residual=None)
    with refused(name, "weight", r"\[40\]", r"\[5, 40\]"):
        call(weight=scalar.expand(5, 40))
    with refused(name, "eps", torch.nan):
        call(eps=torch.nan)
    with refused(name, "p", 1.5):
        call(p=1.5, training=False)
