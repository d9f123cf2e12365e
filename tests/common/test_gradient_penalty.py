"""With create_graph=True, no gradient may silently lose its dependence on an input."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests import cases
from tests.cases import each
from torch_ext import nn


def penalties(function, case, device, autocast=False):
    """The variables, and a penalty on each one's gradient, by name."""
    arguments = case.arguments(case.place(device))
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        outputs = [output for output in tree_leaves(function(**arguments)) if output.requires_grad]
    leaves = {name: arguments[name] for name in case.variables}
    # A linear loss, so that the incoming gradients have no graph of their own.
    loss = sum((output * torch.randn(output.shape).to(device)).sum() for output in outputs)
    gradients = torch.autograd.grad(loss, list(leaves.values()), create_graph=True)
    return leaves, {name: g.square().sum() for name, g in zip(leaves, gradients, strict=True)}


@each(cases.WITH_AUTOGRAD)
@pytest.mark.parametrize("autocast", [False, True])
def test_every_second_derivative_that_is_not_zero_is_refused(op, autocast):
    case = op(torch.float32)
    masks = case.recover_masks("cpu") if case.recover_masks else {}
    plain_leaves, plain = penalties(lambda **given: case.reference(**given, **masks), case, "cpu")
    leaves, ours = penalties(case.ours, case, "cpu", autocast)
    dependences = [
        (of, on)
        for of, penalty in plain.items()
        if penalty.requires_grad
        for on, leaf in plain_leaves.items()
        if torch.autograd.grad(penalty, leaf, retain_graph=True, materialize_grads=True)[0].any()
    ]
    assert dependences
    for of, on in dependences:
        with pytest.raises(RuntimeError, match="no double backward"):
            torch.autograd.grad(ours[of], leaves[on], retain_graph=True, allow_unused=True)


@pytest.mark.parametrize("has_main_grad", [False, True])
def test_penalty_on_the_gradient_of_data_under_autocast(device, has_main_grad):
    layer = nn.GroupedLinear(2, 8, 8, device=device)
    if has_main_grad:
        layer.weight.main_grad = torch.zeros_like(layer.weight)
    x = torch.ones(5, 8, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x, [2, 5])
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        (y.sum() + gradient.square().sum()).backward()


def test_penalty_on_megatrons_placeholder():
    layer = nn.GroupedLinear(2, 8, 8)
    vars(layer.weight).update(main_grad=torch.zeros(2, 8, 8), grad_added_to_main_grad=False)
    y = layer(torch.ones(5, 8, requires_grad=True), [2, 5])
    (gradient,) = torch.autograd.grad(y.sum(), layer.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        (y.sum() + gradient.square().sum()).backward()
