"""Second derivatives: with create_graph=True, no gradient loses its dependence on an input."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_ext
from tests import cases
from tests.cases import each
from tests.support.data import normal
from tests.support.derivatives import of_variables
from torch_ext import functional, nn


def penalty_gradients(function, leaves, autocast=False):
    """By (i, j), the gradient for leaf j of a penalty on the gradient for leaf i."""
    device = leaves[0].device.type
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        outputs = function(*leaves)
    # A linear loss, so that the incoming gradients have no graph of their own.
    fed = [torch.arange(y.numel()).view(y.shape).cos().to(y) for y in outputs]
    found = {}
    for i, gradient in enumerate(torch.autograd.grad(outputs, leaves, fed, create_graph=True)):
        penalty = gradient.square().sum() + 0 * leaves[0].sum()
        seconds = torch.autograd.grad(penalty, leaves, retain_graph=True, materialize_grads=True)
        found |= {(i, j): second.cpu() for j, second in enumerate(seconds)}
    return found


@each(cases.WITH_AUTOGRAD)
def test_every_second_derivative_is_the_references_with_the_same_dropout_mask(device, op):
    case = op(torch.float64)
    expected = penalty_gradients(*of_variables(case, device, reference=True))
    assert any(second.any() for second in expected.values())
    torch.testing.assert_close(penalty_gradients(*of_variables(case, device)), expected)


@each(cases.WITH_AUTOGRAD)
def test_no_second_derivative_is_lost_under_autocast(op):
    case = op(torch.float32)
    expected = penalty_gradients(*of_variables(case, "cpu", reference=True))
    for pair, second in penalty_gradients(*of_variables(case, "cpu"), autocast=True).items():
        # Several roundings to bf16 lie in between. A lost dependence would be off by all of it.
        assert (second - expected[pair]).norm() <= 0.1 * expected[pair].norm() + 1e-6, pair


@each(cases.WITH_AUTOGRAD)
def test_only_one_input_needs_a_second_derivative(op):
    function, leaves = of_variables(op(torch.float64), "cpu")
    expected = penalty_gradients(function, leaves)
    constants = [leaf.detach() for leaf in leaves]
    for i in {0, len(leaves) - 1}:

        def of_one(x, i=i):
            return function(*constants[:i], x, *constants[i + 1 :])

        def of_one_that_has_a_graph(x):
            return [y for y in of_one(x) if y.requires_grad]

        found = penalty_gradients(of_one_that_has_a_graph, [leaves[i]])
        torch.testing.assert_close(found[0, 0], expected[i, i])


@each(cases.WITH_DROPOUT)
def test_second_derivatives_under_checkpointing(op):
    function, leaves = of_variables(op(torch.float64), "cpu")
    found = penalty_gradients(lambda *x: checkpoint(function, *x, use_reentrant=False), leaves)
    torch.testing.assert_close(found, penalty_gradients(function, leaves))


def test_one_tensor_in_several_places_and_a_third_derivative():
    def slope(x):
        y = functional.scaled_dot_product_attention(x, x, x)
        return torch.autograd.grad(functional.swiglu(y, gate=y).sum(), x, create_graph=True)

    x = normal(1, 2, 3, 4, dtype=torch.float64).requires_grad_()
    y = torch.softmax(x @ x.mT / 2, -1) @ x
    torch.testing.assert_close(slope(x), torch.autograd.grad((y * y * y.sigmoid()).sum(), x))
    assert torch.autograd.gradgradcheck(slope, x, fast_mode=True)


def test_an_lstm_that_goes_to_pytorch_by_default():
    case = cases.lstm.functional_call(torch.float32)
    expected = penalty_gradients(*of_variables(case, "cpu", reference=True))
    with torch_ext.use_kernels("auto"):
        found = penalty_gradients(*of_variables(case, "cpu"))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_penalty_on_the_gradient_of_data_reaches_main_grad(device, autocast):
    layer = nn.GroupedLinear(2, 8, 4, bias=True, device=device)
    torch.nn.init.constant_(layer.weight, 0.5)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    x = torch.ones(5, 8, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        y = layer(x, [2, 5])
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (y.sum() + gradient.square().sum()).backward()
    # Each row adds 1 through y, and 2 * (4 * 0.5) through the penalty.
    assert layer.weight.main_grad.flatten(1).tolist() == [[10] * 32, [15] * 32]
    assert layer.weight.grad is None


def test_penalty_on_megatrons_placeholder():
    layer = nn.GroupedLinear(2, 8, 8)
    vars(layer.weight).update(main_grad=torch.zeros(2, 8, 8), grad_added_to_main_grad=False)
    y = layer(torch.ones(5, 8, requires_grad=True), [2, 5])
    (gradient,) = torch.autograd.grad(y.sum(), layer.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="main_grad cannot be differentiated"):
        (y.sum() + gradient.square().sum()).backward()
