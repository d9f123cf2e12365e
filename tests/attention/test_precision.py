"""Gradients of attention that are small differences of large terms, or next to huge hidden ones."""

import pytest
import torch

from tests.cases import attention
from tests.support.case import cast
from tests.support.data import each_half_type, normal
from tests.support.tolerance import assert_identical, largest

each_head_size = pytest.mark.parametrize("head_size", [24, 64, 128])


def sdpa(dtype, **options):
    return attention.sdpa(dtype, 1, **{"queries": 64, "keys": 64, "head_size": 64} | options)


@each_half_type
@each_head_size
@pytest.mark.parametrize("p", [0, 0.1])
def test_keys_and_values_with_a_common_offset(tensor_core_device, dtype, head_size, p):
    """The offset cancels in dQ, and leaves any error of delta behind, ten times as large."""
    case = sdpa(dtype, head_size=head_size, p=p)
    case.inputs["key"] += 10
    case.inputs["value"] += 10
    found = case.run(case.place(tensor_core_device))
    exact, plain = case.references(tensor_core_device)
    for name in ("grad_query", "grad_key"):
        ours, theirs = (largest(each[name].double() - exact[name]) for each in (found, plain))
        # With dropout the offset does not cancel, and both have the error of rounding dS.
        assert ours <= (2 if p else 1) * theirs, name


@each_half_type
@each_head_size
def test_nearly_one_hot_rows(tensor_core_device, dtype, head_size):
    """A query gives its own key about 98% of the weight."""
    case = sdpa(dtype, queries=20, keys=20, head_size=head_size, scale=1.0)
    own = torch.eye(20, head_size, dtype=dtype)
    case.inputs["query"][:], case.inputs["key"][:] = 7 * own, own

    def rounded_once(**inputs):  # In bf16, the plain formula is off by 8%, and so is no measure.
        return case.reference(**cast(inputs, torch.float64)).to(inputs["query"].dtype)

    case.but(reference=rounded_once).check(tensor_core_device)


@each_half_type
def test_a_block_whose_value_bias_is_large(tensor_core_device, dtype):
    case = attention.module(dtype, 2, heads=1, head_size=64, queries=40, bias=True)
    case.inputs["bqkv"][128:] += 30
    found = case.run(case.place(tensor_core_device))["grad_x"]
    exact, plain = (each["grad_x"] for each in case.references(tensor_core_device))
    assert largest(found.double() - exact) <= 2 * largest(plain.double() - exact)


def test_outputs_that_round_to_zero(tensor_core_device):
    """Their remainders must not make them anything else."""
    case = sdpa(torch.float16)
    case.inputs["value"][..., :32] = normal(1, 2, 64, 32, dtype=torch.float16, std=1e-7)
    case.check(tensor_core_device)


@each_half_type
def test_nan_in_a_value_reaches_every_keys_gradient(tensor_core_device, dtype):
    case = sdpa(dtype)
    case.operands["value"][:, :, 3, 5] = torch.nan
    assert case.run(case.place(tensor_core_device))["grad_key"].isnan().all()


def test_saved_tensors_that_come_back_unaligned(tensor_core_device):
    def unaligned(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    case = attention.module(torch.float16, 2, heads=1, head_size=64, queries=40)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unaligned):
        found = case.run(case.place(tensor_core_device))
    case.verify(found, tensor_core_device)


def check_hidden_values_do_not_matter(device, dtype, hider, p):
    options = {"is_causal": True} if hider == "causal" else {"masks": (hider,)}
    case = sdpa(dtype, queries=9, keys=70, p=p, **options)
    if hider == "padding":
        case.inputs["key_padding_mask"][:, 40] = True
    elif hider != "causal":
        case.inputs["attn_mask"][..., 40] = False if hider == "time" else -torch.inf
    expected = case.check(device)
    case.operands["value"][:, :, 40] = torch.finfo(dtype).max
    found = case.run(case.place(device))
    assert_identical(*({name: t + 0 for name, t in each.items()} for each in (found, expected)))


each_hider = pytest.mark.parametrize("hider", ["padding", "time", "additive", "causal"])


@each_hider
@each_half_type
@pytest.mark.parametrize("p", [0, 0.25])
def test_a_huge_hidden_value_in_the_fused_kernels(tensor_core_device, dtype, hider, p):
    check_hidden_values_do_not_matter(tensor_core_device, dtype, hider, p)


@each_hider
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("p", [0, 0.25])
def test_a_huge_hidden_value(device, dtype, hider, p):
    check_hidden_values_do_not_matter(device, dtype, hider, p)
