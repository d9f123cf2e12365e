"""Masks, lengths and ends may come from `inference_mode`, and may change after forward."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests import cases
from tests.cases import attention, each, softmax_dropout
from tests.support.case import DROPOUT_SEED, is_gradient, on_cpu
from tests.support.data import normal
from tests.support.derivatives import of_variables
from tests.support.observe import OpCalls
from tests.support.tolerance import assert_identical
from torch_ext import functional, use_kernels

MASKS = ("mask", "attn_mask", "key_padding_mask", "padding", "time")


def indices_of(case):
    """The names of the inputs that only say which elements count. Float masks are among them."""
    return [n for n, t in case.inputs.items() if n in MASKS or not t.is_floating_point()]


OPS = {name: op for name, op in cases.WITH_AUTOGRAD.items() if indices_of(op(torch.float32))} | {
    "boolean_softmax": partial(softmax_dropout.functional_call, mask="padding"),
    "large_mask": partial(attention.sdpa, batch=1, queries=130, keys=130, masks=("time",)),
}


def gradients(case, device, before=None, after=None):
    operands = case.place(device)
    arguments = case.arguments(operands)
    for name in indices_of(case):
        arguments[name] = (before or torch.clone)(arguments[name].detach())
    torch.manual_seed(DROPOUT_SEED)
    outputs = tree_leaves(case.ours(**arguments))
    for name in indices_of(case) if after else ():
        after(arguments[name])
    fed = [operands[name] for name in filter(is_gradient, operands)]
    leaves = [arguments[name] for name in case.variables if name not in indices_of(case)]
    return on_cpu(dict(enumerate(torch.autograd.grad(outputs[: len(fed)], leaves, fed))))


@each(OPS)
@pytest.mark.usefixtures("deterministic")
def test_backward_has_the_values_that_forward_had(device, op):
    case = op(torch.float32)
    expected = gradients(case, device)
    assert_identical(gradients(case, device, before=torch.inference_mode()(torch.clone)), expected)
    assert_identical(gradients(case, device, after=torch.Tensor.zero_), expected)


@each(cases.WITH_AUTOGRAD)
def test_data_from_inference_mode_beside_inputs_that_learn(op):
    function, (data, *others) = of_variables(op(torch.float32), "cpu")

    def gradients_with(data):
        loss = sum(output.sum() for output in function(data, *others))
        return torch.autograd.grad(loss, others) if others else loss

    expected = gradients_with(data.detach())
    torch.testing.assert_close(gradients_with(torch.inference_mode()(torch.clone)(data)), expected)


def test_a_float_padding_mask_on_its_way_to_pytorch(accelerator):
    case = attention.sdpa(torch.float32).with_inputs(key_padding_mask=normal(3, 7))
    with use_kernels("auto"):
        expected = gradients(case, accelerator)
        torch.testing.assert_close(gradients(case, accelerator, after=torch.Tensor.zero_), expected)


def saved_mask(scores, mask):
    out = functional.softmax_dropout(scores, mask)
    return out, out.grad_fn.saved_tensors[2]


def test_layers_share_one_copy_of_a_large_mask_until_it_changes():
    scores, mask = normal(2, 200, 200).requires_grad_(), normal(200, 200) > 0
    outputs = [functional.softmax_dropout(scores, mask[None]) for _ in range(2)]
    original = mask.clone()
    outputs.append(functional.softmax_dropout(scores, mask.logical_not_()[None]))
    first, second, third = (out.grad_fn.saved_tensors[2][0] for out in outputs)
    assert first.data_ptr() == second.data_ptr()
    assert torch.equal(first, original)
    assert torch.equal(third, mask)


def test_a_change_that_the_version_does_not_count_is_not_missed():
    scores, mask = normal(200, 200).requires_grad_(), normal(200, 200) > 0
    earlier = saved_mask(scores, mask)
    mask.data.logical_not_()
    assert torch.equal(saved_mask(scores, mask)[1], mask)
    del earlier


@pytest.mark.parametrize(
    "spread", [lambda row: row[:200].expand(200, 200), lambda row: row.unfold(0, 200, 1)]
)
def test_the_copy_of_a_mask_that_repeats_its_elements_does_too(spread):
    mask = spread(normal(399))
    _, saved = saved_mask(normal(200, 200).requires_grad_(), mask)
    assert torch.equal(saved, mask)
    assert saved.untyped_storage().nbytes() <= 399 * 4


def test_nothing_is_copied_without_a_backward_pass():
    scores, mask = normal(4, 8).requires_grad_(), normal(4, 8)
    with torch.no_grad(), OpCalls("aten") as seen:
        functional.softmax_dropout(scores, mask)
    assert not seen.calls
