"""PyTorch's own sample inputs, from `op_db` and `module_db`, through our drop-ins of its ops."""

import functools
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from tests.cases.attention import recover_sdpa_mask
from tests.cases.softmax_dropout import dropout
from tests.support.case import Case, cast
from tests.support.data import HALF_TYPES, each_float_type
from tests.support.tolerance import assert_within_tolerance, largest
from torch_ext import functional, nn

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")


@functools.cache
def databases():
    """Imported late, as it takes seconds, and kept from freezing torch.backends for other tests."""
    pytest.importorskip("expecttest")
    freeze, torch.backends.disable_global_flags = torch.backends.disable_global_flags, lambda: None
    try:
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    finally:
        torch.backends.disable_global_flags = freeze
    return {op.name: op for op in op_db}, {info.module_cls: info for info in module_db}


def case_of(ours, theirs, arguments, dtype):
    """Every tensor in `arguments`, which may be nested, is an input."""
    leaves, structure = tree_flatten(arguments)
    inputs = {f"input{i}": leaf for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}

    def call(function, **given):
        filled = [given.pop(f"input{i}", leaf) for i, leaf in enumerate(leaves)]
        args, kwargs = tree_unflatten(filled, structure)
        return function(*args, **kwargs, **given)

    return Case(partial(call, ours), partial(call, theirs), inputs, dtype)


def op_samples(name, dtype):
    op = databases()[0][f"nn.functional.{name}"]
    samples = [((each.input, *each.args), each.kwargs) for each in op.sample_inputs("cpu", dtype)]
    assert len(samples) > 5
    return samples


def pytorchs_attention(query, key, value, *, dropout_p, keep=None, **options):
    """With dropout, its probabilities are read out through an identity for V, for our mask."""
    attend = torch.nn.functional.scaled_dot_product_attention
    if keep is None:
        return attend(query, key, value, **options)
    identity = torch.eye(key.shape[-2], dtype=key.dtype).expand(*key.shape[:-1], -1)
    weights = attend(query, key, identity, **options)
    return dropout(weights, keep.view(weights.shape), dropout_p) @ value


def recover_masks(shape, p, device):
    return {"keep": recover_sdpa_mask(shape, p, device)}


def check_against_the_scores_rounding(case, device):
    """The samples' scores reach the hundreds, so one rounding of one score makes a result's error.

    That of fp32 and fp64 is then a matter of luck, and PyTorch's often exceeds twice ours, as ours
    does twice PyTorch's. So they are held to what a rounding of the largest score does.
    """
    query, key = case.inputs["input0"], case.inputs["input1"]
    shift = torch.finfo(case.dtype).eps * largest(query @ key.mT) * key.shape[-1] ** -0.5
    exact, _ = case.references(device)
    found = cast(case.run(case.place(device)), torch.float64)
    torch.testing.assert_close(found, exact, rtol=0, atol=shift * max(map(largest, exact.values())))


@each_float_type
def test_scaled_dot_product_attention(device, dtype):
    ours, half_cases = functional.scaled_dot_product_attention, []
    for args, kwargs in op_samples("scaled_dot_product_attention", dtype):
        case = case_of(ours, pytorchs_attention, (args, kwargs), dtype)
        if p := kwargs["dropout_p"]:
            batch = torch.broadcast_shapes(args[0].shape[:-2], args[1].shape[:-2])
            shape = (batch.numel(), 1, args[0].shape[-2], args[1].shape[-2])
            case = case.but(recover_masks=partial(recover_masks, shape, p))
        if dtype in HALF_TYPES:
            case.but(differentiable=False).check(device)
            half_cases.append(case)
        else:
            check_against_the_scores_rounding(case, device)
    if half_cases:
        check_as_one_call(half_cases, device)


def first_term_of_dx(case, device):
    """The norm of one element does not depend on it: dy y / x cancels against the mean's term."""
    y = case.references(device)[0]["output0"]
    return {"grad_input0": case.operands["grad_output0"] * y / case.inputs["input0"]}


@each_float_type
def test_rms_norm(device, dtype):
    for sample in op_samples("rms_norm", dtype):
        case = case_of(functional.rms_norm, torch.nn.functional.rms_norm, sample, dtype)
        if case.inputs["input0"].shape == (1,):
            case = case.but(cancelling=first_term_of_dx)
        case.check(device)


def test_rms_norm_refuses_what_pytorch_does():
    samples = [
        each.sample_input for each in databases()[0]["nn.functional.rms_norm"].error_inputs("cpu")
    ]
    assert samples
    for sample in samples:
        with pytest.raises((RuntimeError, ValueError), match=r"^rms_norm: "):
            functional.rms_norm(sample.input, *sample.args, **sample.kwargs)


def call_module(module, parameters, args, kwargs):
    return torch.func.functional_call(module, parameters, args, kwargs)


def check_as_one_call(cases, device):
    """Joins the results of one name, as a few elements are too few for an error to be a measure."""
    placed = [(case, case.place(device)) for case in cases]  # before a run resets the seed
    judged = [(case.run(operands), *case.references(device)) for case, operands in placed]
    for found, _, plain in judged:
        assert {name: (t.shape, t.dtype) for name, t in found.items()} == {
            name: (t.shape, t.dtype) for name, t in plain.items()
        }

    def joined(samples):
        names = {name for sample in samples for name in sample}
        return {n: torch.cat([each[n].flatten() for each in samples if n in each]) for n in names}

    assert_within_tolerance(*map(joined, zip(*judged, strict=True)), cases[0].dtype)


@pytest.mark.parametrize("name", ["MultiheadAttention", "LSTM", "RMSNorm"])
@pytest.mark.parametrize(("dtype", "training"), [(torch.float32, True), (torch.bfloat16, False)])
def test_modules(device, name, dtype, training):
    info = databases()[1][getattr(torch.nn, name)]
    samples = info.module_inputs_func(info, "cpu", dtype, requires_grad=False, training=training)
    assert len(samples) > 5

    def with_new_parameters(sample):
        built, fed = sample.constructor_input, sample.forward_input
        ours, theirs = (
            getattr(package, name)(*built.args, **built.kwargs).train(training)
            for package in (nn, torch.nn)
        )
        parameters = {key: value.to(dtype) for key, value in theirs.state_dict().items()}
        # The samples reach 9, which saturates gates and softmax. One rounding of one gate then
        # decides a gradient's error, and in bf16 leaves no digit to judge.
        args = tree_map_only(torch.Tensor, lambda x: x / 8, fed.args)
        arguments = ((parameters, args, fed.kwargs), {})
        calls = (partial(call_module, module) for module in (ours, theirs))
        return case_of(*calls, arguments, dtype)

    # A parameter has a few elements, whose gradients one draw may leave all cancelled to near zero.
    for draws in [[with_new_parameters(sample) for _ in range(3)] for sample in samples]:
        check_as_one_call(draws, device)
