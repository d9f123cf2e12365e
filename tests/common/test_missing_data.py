"""Tensors that have a shape but no data: a clear error, or the right result, and never a crash."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

from tests import cases
from tests.cases import each
from tests.common.test_bad_input import BACKWARDS, names_of
from tests.support.case import DROPOUT_SEED, on_cpu
from tests.support.errors import refused
from tests.support.observe import OpCalls
from tests.support.tolerance import assert_identical
from torch_ext import nn, raw, use_kernels

# These entry points of `raw` do not pass through PyTorch's dispatcher.
BOUND = cases.only("raw_softmax_dropout", "raw_self_additive", "raw_encdec_norm_add", "raw_lstm")


def shrunk(tensor, size):
    copy = tensor.clone()
    copy.untyped_storage().resize_(size)
    return copy


def freed(tensor):
    return shrunk(tensor, 0)


def one_element_short(tensor):
    return shrunk(tensor, tensor.nbytes - tensor.itemsize)


def zero_tensor(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def inputs_of(case, device="cpu"):
    operands = case.place(device)
    return {name: operands[name] for name in case.inputs}


def assert_each_is_refused(call, tensors, spoil, *mentions):
    before = on_cpu(tensors)
    for name, tensor in tensors.items():
        with refused(f"{names_of(name)}|x|query|input|dy", *mentions):
            call(**tensors | {name: spoil(tensor)})
    assert_identical(tensors, before)


@each(cases.without(cases.ALL, "grouped_linear"))  # PyTorch refuses to transpose its weight first.
@pytest.mark.parametrize("spoil", [freed, one_element_short])
@pytest.mark.parametrize("kernels", ["auto", "own"])
def test_forward_arguments_need_their_storage(op, spoil, kernels):
    case = op(torch.float32)
    with use_kernels(kernels):
        assert_each_is_refused(case.ours, inputs_of(case), spoil, "storage")


@each(BACKWARDS)
def test_raw_backward_arguments_need_their_storage(op):
    assert_each_is_refused(*op("cpu"), freed, "storage")


@each(cases.WITH_AUTOGRAD | cases.FORWARD_ONLY)
def test_every_tensor_of_every_op_needs_its_storage(device, op):
    """Backward's too, as when FSDP has not gathered a weight again."""
    case = op(torch.float16)
    operands = case.place(device)
    with OpCalls("torch_ext") as seen:
        case.step(operands)
    for call, args, _ in seen.calls:
        leaves, tree = torch.utils._pytree.tree_flatten(args)
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                with torch.no_grad(), refused("storage"):
                    call(*tree.unflatten([*leaves[:i], freed(leaf), *leaves[i + 1 :]]))


def test_freed_weight_is_not_taken_for_an_absent_one(device):
    norm = nn.RMSNorm(8, device=device)
    norm.weight.untyped_storage().resize_(0)
    with refused("weight", "storage", 32, 0):
        norm(torch.ones(2, 8, device=device))


@each(BOUND)
@pytest.mark.parametrize(
    ("spoil", "kind"),
    [(FakeTensorMode().from_tensor, "FakeTensor"), (lambda t: TwoTensor(t, t), "DTensor")],
    ids=["fake", "wrapper"],
)
def test_raw_refuses_subclasses_without_data(op, spoil, kind):
    case = op(torch.float32)
    assert_each_is_refused(case.ours, inputs_of(case), spoil, kind)


def test_raw_refuses_a_fake_mode_and_torch_func():
    def softmax(x):
        return raw.mask_softmax_dropout_forward(False, False, 1, x, None, 0.0)[0]

    x = torch.ones(2, 3, 4)
    with FakeTensorMode(allow_non_fake_inputs=True), refused("FakeTensorMode"):
        softmax(x)
    for transformed in (torch.func.functionalize(softmax), torch.vmap(softmax)):
        with refused("input", "torch.func"):
            transformed(x)


def assert_zero_tensors_are_zeros(call, tensors):
    def results(name, make):
        torch.manual_seed(DROPOUT_SEED)
        return dict(enumerate(tree_leaves(call(**tensors | {name: make(tensors[name])}))))

    for name in tensors.keys() - {"group_ends"}:
        assert_identical(results(name, zero_tensor), results(name, torch.zeros_like))


@each(cases.WITH_AUTOGRAD | cases.RAW)
def test_zero_tensors_in_forward(op):
    case = op(torch.float32)
    assert_zero_tensors_are_zeros(case.ours, inputs_of(case))


@each(BACKWARDS)
def test_zero_tensors_in_raw_backward(op):
    assert_zero_tensors_are_zeros(*op("cpu"))


def test_zero_tensor_cannot_be_added_to():
    x = torch.ones(3, 2)
    with refused("grad", "ZeroTensor"):
        raw.npu_groupmatmul_add_fp32(x, x, [3], zero_tensor(torch.ones(1, 2, 2)))
