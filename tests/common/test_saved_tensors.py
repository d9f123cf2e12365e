"""What backward does not read is not saved, so the caller may change it in place, as in PyTorch."""

import pytest
import torch

import torch_ext
from tests.support.data import normal
from torch_ext.functional import scaled_dot_product_attention


def gradient(function, x):
    torch.manual_seed(0)
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).float().square().sum(), x)[0].cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_output_of_attention_on_the_cpu(dtype, is_transposed):
    def attend(x):
        x = x.transpose(1, 2) if is_transposed else x
        return scaled_dot_product_attention(x, x, x, dropout_p=0.1)

    x = normal(2, 3, 5, 8, dtype=dtype)
    with torch_ext.use_kernels("auto"):
        in_place = gradient(lambda x: attend(x).mul_(2), x)
        assert torch.equal(in_place, gradient(lambda x: attend(x) * 2, x))


def test_the_output_of_attention_at_a_head_size_that_is_not_fused(accelerator):
    x = normal(2, 3, 5, 20, dtype=torch.float16).to(accelerator)
    in_place = gradient(lambda x: scaled_dot_product_attention(x, x, x).mul_(2), x)
    assert torch.equal(in_place, gradient(lambda x: scaled_dot_product_attention(x, x, x) * 2, x))


@pytest.mark.parametrize("is_cross", [False, True])
def test_the_inputs_of_frozen_attention(device, is_cross):
    layer = torch_ext.nn.MultiheadAttention(16, 2, dropout=0.1).to(device).requires_grad_(False)

    def with_residual(add):
        def step(x):
            x = x.clone()
            memory = x[:] if is_cross else x
            return add(x, layer(x, memory, memory, need_weights=False)[0])

        return gradient(step, normal(5, 3, 16).to(device))

    torch.manual_seed(1)
    in_place = with_residual(torch.Tensor.add_)
    torch.manual_seed(1)
    assert torch.equal(in_place, with_residual(torch.Tensor.add))


def test_the_input_of_frozen_experts(device):
    layer = torch_ext.nn.GroupedLinear(2, 8, 8, device=device).requires_grad_(False)

    def with_residual(add):
        return gradient(lambda x: add(x := x.clone(), layer(x, [2, 5])), normal(5, 8).to(device))

    torch.manual_seed(1)
    in_place = with_residual(torch.Tensor.add_)
    torch.manual_seed(1)
    assert torch.equal(in_place, with_residual(torch.Tensor.add))


def test_the_weight_of_experts_whose_input_is_data(device):
    layer = torch_ext.nn.GroupedLinear(2, 8, 8, device=device)
    loss = layer(torch.ones(5, 8, device=device), [2, 5]).sum()
    layer.weight.detach().zero_()
    loss.backward()
    assert layer.weight.grad[:, 0, 0].tolist() == [2, 3]


@pytest.mark.parametrize("is_cross", [False, True])
def test_frozen_attention_has_a_second_derivative_without_its_inputs(device, is_cross):
    layer = torch_ext.nn.MultiheadAttention(16, 2, dtype=torch.float64).requires_grad_(False)
    layer.in_proj_bias.normal_().requires_grad_()
    stock = torch.nn.MultiheadAttention(16, 2, dtype=torch.float64)
    stock.load_state_dict(layer.state_dict())
    start = normal(5, 3, 16, dtype=torch.float64)

    def curvatures(layer, x, need_weights):
        leaves = (x.requires_grad_(), layer.in_proj_bias)
        query = x.clone()
        memory = query.cos() if is_cross else query
        out = layer(query, memory, memory, need_weights=need_weights)[0]
        if not need_weights:
            memory.detach().zero_()
        slopes = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return [g.cpu() for g in torch.autograd.grad(sum(s.square().sum() for s in slopes), leaves)]

    ours = curvatures(layer.to(device), start.to(device, copy=True), need_weights=False)
    torch.testing.assert_close(ours, curvatures(stock, start, need_weights=True))
