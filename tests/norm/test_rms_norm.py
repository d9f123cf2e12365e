"""RMSNorm and its ordinary backward."""

from functools import partial

import pytest
import torch

from tests.cases import rms_norm
from tests.support.case import Case
from tests.support.data import (
    FLOAT_TYPES,
    MANY_ROWS,
    ROW_WIDTHS,
    accumulation_type,
    each_float_type,
    each_half_type,
    half_and_single,
    normal,
)
from tests.support.errors import refused
from tests.support.tolerance import assert_identical, assert_within_tolerance
from torch_ext import functional, nn, raw


@each_float_type
@pytest.mark.parametrize("width", ROW_WIDTHS)
def test_rows_of_any_width(device, dtype, width):
    rms_norm.forward_with_rstd(dtype, 1, width=width).check(device)


@half_and_single
@pytest.mark.parametrize(("rows", "width"), MANY_ROWS)
def test_many_rows(device, dtype, rows, width):
    rms_norm.functional_call(dtype, leading=(rows,), width=width).check(device)


@pytest.mark.parametrize("op", [rms_norm.functional_call, rms_norm.raw_pair])
@pytest.mark.parametrize(
    ("leading", "row_shape"), [((), (43,)), ((), (3, 5)), ((7,), (2, 3, 5)), ((2, 1, 3), (1, 6))]
)
def test_gamma_spans_any_trailing_dimensions(device, op, leading, row_shape):
    op(torch.float32, leading=leading, row_shape=row_shape).check(device)


@each_float_type
@pytest.mark.parametrize("gamma_type", FLOAT_TYPES)
def test_weight_of_any_float_type(device, dtype, gamma_type):
    case = rms_norm.functional_call(dtype, width=43, gamma_type=gamma_type)
    coarser = max(dtype, gamma_type, key=lambda type: torch.finfo(type).eps)
    assert case.but(dtype=coarser).check(device)["output0"].dtype == dtype


@each_half_type
def test_fp32_gamma_and_its_gradient_are_never_rounded(device, dtype):
    case = rms_norm.raw_pair(dtype, gamma_type=torch.float32)
    dgamma = case.check(device)["grad_gamma"]
    exact = case.references(device)[0]["grad_gamma"]
    torch.testing.assert_close(dgamma, exact.float())


@each_float_type
@pytest.mark.parametrize("eps", [None, 0.0, 1e-5])
def test_without_weight_as_pytorch(device, dtype, eps):
    # Small enough that the default eps matters. That is the eps of the opmath type.
    default = torch.finfo(accumulation_type(dtype)).eps
    inputs = {"input": normal(3, 43, dtype=dtype, std=default**0.5)}
    theirs = partial(torch.nn.functional.rms_norm, eps=default if eps is None else eps)
    ours = partial(functional.rms_norm, eps=eps)
    Case(*(partial(op, normalized_shape=[43]) for op in (ours, theirs)), inputs, dtype).check(
        device
    )


def test_squares_are_summed_in_fp32(device):
    case = rms_norm.functional_call(torch.float16, width=264)
    case.with_inputs(input=normal(3, 264, dtype=torch.float16, std=3000)).but(
        reference=partial(torch.nn.functional.rms_norm, normalized_shape=[264], eps=rms_norm.EPS)
    ).check(device)


def test_only_y_is_differentiable(device):
    case = rms_norm.forward_with_rstd(torch.float32)
    y, rstd = case.ours(**case.arguments(case.place(device)))
    assert (y.requires_grad, rstd.requires_grad) == (True, False)


@each_float_type
@pytest.mark.parametrize("rstd_shape", [(3, 5), (3, 5, 1)])
def test_raw_backward_uses_rstd_as_given(device, dtype, rstd_shape):
    def reference(**tensors):
        dx, dgamma = rms_norm.backward_reference(**tensors)
        return dx.to(tensors["x"].dtype), dgamma

    inputs = rms_norm.backward_inputs(dtype)
    inputs["rstd"] = inputs["rstd"].view(rstd_shape)
    case = Case(raw.rms_norm_backward, reference, inputs, dtype, differentiable=False)
    dgamma = case.check(device)["output1"]
    exact, plain = ({"dgamma": found["output1"]} for found in case.references(device))
    assert_within_tolerance({"dgamma": dgamma}, exact, plain, accumulation_type(dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"normalized_shape": 6},
        {"normalized_shape": (5, 6), "eps": 0.1},
        {"normalized_shape": [6], "elementwise_affine": False},
    ],
)
def test_module_is_a_drop_in(device, options):
    ours = nn.RMSNorm(**options, device=device, dtype=torch.float64)
    theirs = torch.nn.RMSNorm(**options, dtype=torch.float64)
    assert_identical(ours.state_dict(), theirs.state_dict())
    assert ours.extra_repr() == theirs.extra_repr()

    def call(layer, input, **parameters):
        return torch.func.functional_call(layer, parameters, (input,))

    inputs = {name: torch.randn_like(value) for name, value in theirs.state_dict().items()}
    inputs["input"] = normal(3, 5, 6, dtype=torch.float64)
    Case(partial(call, ours), partial(call, theirs), inputs, torch.float64).check(device)


@pytest.mark.parametrize("normalized_shape", [(7,), (4, 6), (2, 3, 6), ()])
def test_normalized_shape_must_end_the_input(device, normalized_shape):
    with refused("normalized_shape", ", ".join(map(str, normalized_shape))):
        functional.rms_norm(torch.ones(3, 6, device=device), normalized_shape)


def test_raw_gamma_is_of_the_inputs_type_or_fp32(device):
    case = rms_norm.backward_quant(torch.float16, gamma_type=torch.bfloat16)
    with refused("gamma", torch.bfloat16):
        case.call(device)


def test_eps_must_be_a_number(device):
    eps = torch.nan
    with refused("eps", eps):
        functional.rms_norm(torch.ones(3, 6, device=device), [6], eps=eps)


def test_gamma_needs_a_dimension(device):
    one = torch.ones((), device=device)
    for x in (one, one.expand(3)):
        with refused("gamma", "one or more"):
            raw.rms_norm_forward(x, one, 1e-5)
