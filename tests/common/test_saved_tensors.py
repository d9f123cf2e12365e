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


def test_frozen_attention_still_refuses_a_second_derivative():
    layer = torch_ext.nn.MultiheadAttention(16, 2).requires_grad_(False)
    x = normal(5, 3, 16).requires_grad_()
    loss = layer(x, x, x, need_weights=False)[0].sum()
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiated twice"):
        torch.autograd.grad(loss + slope.square().sum(), x)
