"""The judges themselves: a check that could not fail would leave the whole suite green."""

import functools
from types import SimpleNamespace

import pytest
import torch

from tests import cases
from tests.cases import each, rms_norm, swiglu
from tests.support import layouts
from tests.support.case import cast
from tests.support.data import each_float_type, normal
from tests.support.devices import ROOT
from tests.support.kernel_coverage import KernelCoverage
from tests.support.tolerance import assert_within_tolerance, same_bits
from torch_ext._tolerance import LooseBoundError, allowed_error, largest


def test_tolerance_rule():
    exact, plain = torch.tensor([1.0, -4.0]).double(), torch.tensor([1.125, -4.0])
    assert allowed_error(exact, plain, torch.float16) == 2 * 0.125 + 4 * 2**-10
    assert allowed_error(exact, plain, torch.bfloat16) == 2 * 0.125 + 4 * 2**-7
    assert allowed_error(exact, plain, torch.float32) == 2 * 0.125 + 8 * 4 * 2**-23
    assert allowed_error(exact, exact, torch.float64) == 8 * 4 * 2**-52


@each_float_type
def test_a_large_result_lends_no_slack_to_a_small_one(dtype):
    exact = {"small": normal(9, dtype=dtype, std=0.01), "large": normal(9, dtype=dtype, std=1000)}
    wrong = exact | {"small": exact["small"].double() * (1 + 9 * torch.finfo(dtype).eps)}
    with pytest.raises(AssertionError, match=r"^small is off"):
        assert_within_tolerance(wrong, cast(exact, torch.float64), exact, dtype)


@each(cases.without(cases.ALL, "rms_norm_backward_quant"))
@pytest.mark.parametrize("factor", [0, 0.9])
def test_any_result_that_is_too_small_fails_its_case(op, factor):
    case = op(torch.bfloat16)
    exact, plain = case.references("cpu")
    for name in exact:
        with pytest.raises(AssertionError, match=f"^{name} is off"):
            case.verify(plain | {name: factor * exact[name]}, "cpu", same_types=False)


def test_a_bound_that_would_pass_a_result_a_tenth_too_small_is_refused():
    exact = {"y": torch.ones(3).double()}
    assert_within_tolerance(exact, exact, {"y": 1.049 * exact["y"]}, torch.float32)
    with pytest.raises(AssertionError, match="y cannot be judged"):
        assert_within_tolerance(exact, exact, {"y": 1.051 * exact["y"]}, torch.float32)
    with pytest.raises(LooseBoundError):
        allowed_error(exact["y"], exact["y"], torch.float32, sum_length=10**12)


def test_zeros_must_be_exact_unless_the_case_says_that_they_cancel():
    zeros, noise = ({"y": torch.full([3], value).double()} for value in (0, 1e-7))
    assert_within_tolerance(zeros, zeros, zeros, torch.float32)
    with pytest.raises(AssertionError, match="y is off"):
        assert_within_tolerance(noise, zeros, zeros, torch.float32)
    with pytest.raises(AssertionError, match="y is off"):
        assert_within_tolerance(noise, zeros, noise, torch.float32)
    with pytest.raises(AssertionError, match="y cannot be judged"):
        assert_within_tolerance(noise, {"y": noise["y"] / 1e9}, noise, torch.float32)
    assert_within_tolerance(noise, zeros, zeros, torch.float32, cancelling={"y": torch.ones(3)})
    with pytest.raises(AssertionError, match="y is off"):
        assert_within_tolerance(
            noise, zeros, zeros, torch.float32, cancelling={"y": torch.ones(3) / 10}
        )


def test_a_result_that_underflows_must_be_zeros():
    exact, zeros = {"y": torch.full([3], 1e-9).double()}, {"y": torch.zeros(3).half()}
    assert_within_tolerance(zeros, exact, zeros, torch.float16)
    with pytest.raises(AssertionError, match="y is off"):
        assert_within_tolerance({"y": zeros["y"] + 2**-24}, exact, zeros, torch.float16)


def test_a_result_that_does_not_cancel_cannot_claim_to():
    ones = torch.ones(3).double()
    with pytest.raises(LooseBoundError, match="does not cancel"):
        allowed_error(ones, ones, torch.float32, cancelling=5 * ones)


def test_only_a_long_sum_in_a_wide_type_gets_a_factor():
    def factor(dtype, n):
        one = torch.ones(1).double()
        return allowed_error(one, one, dtype, sum_length=n) / allowed_error(one, one, dtype)

    assert [factor(torch.float32, n) for n in (1, 64, 256, 65536)] == [1, 1, 2, 32]
    assert factor(torch.float64, 65536) == 32
    assert factor(torch.float16, 65536) == factor(torch.bfloat16, 65536) == 1


@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("length", [4096, 16384])
def test_the_factor_admits_the_least_accurate_order_but_no_lost_term(mean, length):
    terms = mean + normal(length, 64)
    exact = terms.double().sum(0)
    allowed = allowed_error(exact, exact, torch.float32, sum_length=length)
    one_by_one = functools.reduce(torch.add, terms)
    assert allowed_error(exact, exact, torch.float32) < largest(one_by_one - exact) <= allowed
    assert largest(terms[-1]) > allowed


@each_float_type
@pytest.mark.parametrize("name", ["output0", "grad_input", "grad_gate"])
@pytest.mark.parametrize("error", [torch.nan, 1.0])
def test_one_wrong_element_fails_a_case(dtype, name, error):
    case = swiglu.functional_call(dtype)
    _, results = case.references("cpu")
    case.verify(results, "cpu")
    results[name][-1, -1, -1] += error
    with pytest.raises(AssertionError, match=f"{name} is off"):
        case.verify(results, "cpu")


def test_a_modified_argument_fails_a_case():
    def overwriting(input, gate):
        result = swiglu.reference(input, gate)
        gate.zero_()
        return result

    with pytest.raises(AssertionError, match="gate"):
        swiglu.functional_call(torch.float32).but(ours=overwriting, differentiable=False).check(
            "cpu"
        )


def test_truncated_codes_fail_a_case():
    case = rms_norm.backward_quant(torch.float32)
    _, plain = case.references("cpu")
    scaled = plain["output0"].clamp(-128, 127)
    case.verify(plain | {"output0": scaled.round().char()}, "cpu")
    with pytest.raises(AssertionError, match="became"):
        case.verify(plain | {"output0": scaled.char()}, "cpu")


@pytest.mark.parametrize("layout", [*layouts.STRIDED, layouts.far_apart, layouts.far_along(-1)])
def test_layouts_change_the_strides_and_keep_the_values(layout):
    tensor = normal(3, 4, 5)
    view = layout(tensor)
    assert same_bits(view, tensor)
    assert (view.stride(), view.storage_offset()) != (tensor.stride(), 0)


@pytest.mark.parametrize(
    ("by_workers", "path", "status"),
    [
        (["a", "b"], "tests", pytest.ExitCode.OK),
        (["a", "a"], "tests", pytest.ExitCode.TESTS_FAILED),
        (["a", "a"], "tests/swiglu/test_swiglu.py", pytest.ExitCode.OK),
    ],
)
def test_a_full_run_fails_if_no_worker_launched_some_kernel(by_workers, path, status):
    def finish(launched, reports=(), **config):
        plugin = KernelCoverage(SimpleNamespace(kernels=lambda: "ab", launched=lambda: launched))
        for report in reports:
            plugin.pytest_testnodedown(report)
        config = SimpleNamespace(
            args=[path],
            invocation_params=SimpleNamespace(dir=ROOT),
            getoption=lambda name, default: default,
            **config,
        )
        session = SimpleNamespace(config=config, exitstatus=pytest.ExitCode.OK, shouldfail=False)
        plugin.pytest_sessionfinish(session)
        return session

    reports = [finish([kernel], workeroutput={}).config for kernel in by_workers]
    assert finish([], reports).exitstatus == status
