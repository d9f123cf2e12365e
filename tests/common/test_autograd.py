"""How the ops take part in autograd."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests import cases
from tests.cases import each
from tests.support.case import DROPOUT_SEED, is_gradient, on_cpu
from tests.support.derivatives import of_variables
from tests.support.tolerance import assert_identical
from torch_ext import functional, nn, raw


def forward(case, device):
    """The leaves, the outputs that have a gradient, and what to feed those."""
    operands = case.place(device)
    arguments = case.arguments(operands)
    outputs = [output for output in tree_leaves(case.ours(**arguments)) if output.requires_grad]
    fed = [operands[name] for name in filter(is_gradient, operands)]
    return {name: arguments[name] for name in case.variables}, outputs, fed


@each(cases.WITH_AUTOGRAD)
def test_gradcheck(device, op):
    function, variables = of_variables(op(torch.float64), device)
    assert torch.autograd.gradcheck(function, variables, fast_mode=True)


@each(cases.WITH_AUTOGRAD)
@pytest.mark.usefixtures("deterministic")
def test_backward_twice_agrees_and_changes_no_output(device, op):
    leaves, outputs, fed = forward(op(torch.float32), device)

    def everything():
        gradients = torch.autograd.grad(outputs, list(leaves.values()), fed, retain_graph=True)
        return on_cpu(dict(enumerate([*outputs, *gradients])))

    before = on_cpu(dict(enumerate(outputs)))
    first = everything()
    assert_identical(first, everything())
    assert_identical(before, {index: first[index] for index in before})


@each(cases.WITH_AUTOGRAD)
def test_any_one_input_may_need_a_gradient(device, op):
    case = op(torch.float32)
    everything = case.check(device)
    for wanted in case.variables:
        alone = case.but(
            inputs=case.operands,
            constants=tuple(set(case.variables) - {wanted}),
            recover_masks=None,
        )
        name = f"grad_{wanted}"
        torch.testing.assert_close(alone.run(case.place(device))[name], everything[name])


@each(cases.WITH_AUTOGRAD)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forward_without_autograd(device, op, mode):
    case = op(torch.float32)
    expected = case.run(case.place(device))
    torch.manual_seed(DROPOUT_SEED)
    with mode():
        outputs = tree_leaves(case.call(device))
    for index, output in enumerate(outputs):
        torch.testing.assert_close(output.cpu(), expected[f"output{index}"])


@each(cases.WITH_AUTOGRAD)
def test_gradgradcheck(device, op):
    function, variables = of_variables(op(torch.float64), device)
    assert torch.autograd.gradgradcheck(function, variables, fast_mode=True)


@each(cases.WITH_AUTOGRAD)
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.usefixtures("deterministic")
def test_checkpointing_changes_nothing(device, op, use_reentrant):
    case = op(torch.float32)

    def results(wrap):
        operands = case.place(device)
        arguments = case.arguments(operands)

        def positional(*tensors):
            return tuple(tree_leaves(case.ours(**dict(zip(arguments, tensors, strict=True)))))

        torch.manual_seed(DROPOUT_SEED)
        outputs = wrap(positional)(*arguments.values())
        fed = [operands[name] for name in filter(is_gradient, operands)]
        torch.autograd.backward(outputs[: len(fed)], fed)
        return dict(enumerate(outputs)) | {name: arguments[name].grad for name in case.variables}

    checkpointed = results(lambda call: partial(checkpoint, call, use_reentrant=use_reentrant))
    assert_identical(checkpointed, results(lambda call: call))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_adds_into_main_grad_once(device, use_reentrant):
    layer = nn.GroupedLinear(2, 4, 3, device=device)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    x = torch.ones(7, 4, device=device, requires_grad=True)
    checkpoint(layer, x, torch.tensor([2, 7]), use_reentrant=use_reentrant).sum().backward()
    assert layer.weight.main_grad.flatten(1).tolist() == [[2] * 12, [5] * 12]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: raw.swiglu_forward(x, x),
        lambda x: raw.rms_norm_forward(x, x[0, 0], 1e-5),
        lambda x: raw.mask_softmax_dropout_forward(False, True, 1, x, None, 0.0),
        lambda x: raw.self_attn_forward(
            False, False, True, 1, x, x[:3].flatten(0, 1), x[0], None, 0
        ),
        lambda x: raw.lstm_forward(x, (x[:1], x[:1]), [x.flatten(0, 1)] * 2 + [x[0].flatten()] * 2),
    ],
    ids=["swiglu", "rms_norm", "softmax_dropout", "attention", "lstm"],
)
def test_raw_takes_parameters_and_never_gives_a_silent_gradient(device, call):
    x = torch.ones(4, 4, 4, device=device, requires_grad=True)
    result = tree_leaves(call(x))[0]
    with pytest.raises(RuntimeError):
        result.sum().backward()
    assert x.grad is None


@pytest.mark.parametrize(
    "op",
    [
        lambda x, p, scale: functional.softmax_dropout(x, p=p, scale=scale),
        lambda x, p, scale: functional.scaled_dot_product_attention(x, x, x, None, p, scale=scale),
    ],
    ids=["softmax_dropout", "attention"],
)
def test_a_tensor_in_a_numbers_place_is_read_once(op):
    x = torch.randn(2, 5, 8, requires_grad=True)
    torch.manual_seed(DROPOUT_SEED)
    expected = torch.autograd.grad(op(x, 0.25, 0.5).square().sum(), x)
    numbers = torch.tensor([0.25, 0.5])
    torch.manual_seed(DROPOUT_SEED)
    loss = op(x, *numbers).square().sum()
    numbers.mul_(2)
    assert torch.equal(*torch.autograd.grad(loss, x), *expected)
