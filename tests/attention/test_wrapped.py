"""Attention goes through PyTorch's function whenever something has wrapped that."""

from functools import partial

import pytest
import torch
from torch.nn import functional as torch_functional
from torch.nn.attention.bias import causal_lower_right

from tests.cases import attention
from tests.support.data import normal
from tests.support.errors import refused
from torch_ext import functional, nn, use_kernels
from torch_ext._ops.attention.library import pytorch_attention_is_wrapped

NAME = "scaled_dot_product_attention"
STOCK = torch_functional.scaled_dot_product_attention


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is STOCK else result


def test_a_replacement_is_noticed_also_by_a_compiled_graph(monkeypatch):
    def marked(x):
        return x + pytorch_attention_is_wrapped()

    calls = [marked, torch.compile(marked, backend="eager", fullgraph=True)]
    assert [call(torch.zeros(1)) for call in calls] == [0, 0]
    monkeypatch.setattr(torch_functional, NAME, lambda *args: STOCK(*args))
    assert [call(torch.zeros(1)) for call in calls] == [1, 1]


def test_a_replacement_that_is_running_does_not_count(monkeypatch):
    monkeypatch.setattr(torch_functional, NAME, partial(lambda: pytorch_attention_is_wrapped()))
    assert pytorch_attention_is_wrapped()
    assert not torch_functional.scaled_dot_product_attention()


def test_an_unknown_mode_counts_unless_our_kernels_are_demanded():
    with use_kernels("auto"), torch.device("cpu"):
        assert not pytorch_attention_is_wrapped()
        with Doubling():
            assert pytorch_attention_is_wrapped()
            with use_kernels("own"):
                assert not pytorch_attention_is_wrapped()


@pytest.fixture
def wrapped_calls(monkeypatch):
    """Wraps PyTorch's function, and lists the arguments that the wrapper is given."""
    calls = []

    def wrapper(*args, **keywords):
        calls.append((args, keywords))
        return STOCK(*args, **keywords)

    monkeypatch.setattr(torch_functional, NAME, wrapper)
    return calls


@pytest.mark.parametrize(
    "op",
    [
        attention.sdpa,
        partial(attention.sdpa, heads=4, kv_heads=2, is_causal=True, scale=0.3),
        partial(attention.sdpa, masks=("time",), is_causal=True),
        partial(attention.sdpa, masks=("additive", "padding"), is_causal=True),
        partial(attention.module, bias=True, masks=("additive", "time")),
        partial(attention.module, cross=True, norm_add=True, masks=("padding",)),
    ],
)
def test_every_kind_of_call_is_translated(op, wrapped_calls):
    case = op(torch.float64)
    torch.testing.assert_close(case.run(case.place("cpu")), case.references("cpu")[0])
    assert len(wrapped_calls) == 1


def test_a_lower_right_causal_mask_is_translated(wrapped_calls):
    q, k, bias = normal(2, 2, 3, 4), normal(2, 2, 5, 4), causal_lower_right(3, 5)
    expected = STOCK(q, k, k, torch.ones(3, 5, dtype=torch.bool).tril(2))
    torch.testing.assert_close(functional.scaled_dot_product_attention(q, k, k, bias), expected)
    assert len(wrapped_calls) == 1


@pytest.mark.parametrize("training", [False, True])
def test_the_wrapper_sees_causality_and_dropout_as_from_pytorchs_module(wrapped_calls, training):
    x = normal(5, 3, 8)
    layer = nn.MultiheadAttention(8, 2, dropout=0.25).train(training)
    layer(x, x, x, need_weights=False, is_causal=True)
    ((arguments, keywords),) = wrapped_calls
    assert (arguments[3:], keywords) == ((None, 0.25 * training, True), {})


@pytest.mark.usefixtures("wrapped_calls")
def test_bad_input_gets_our_message():
    q = normal(2, 2, 3, 4)
    with refused("key_padding_mask"):
        functional.scaled_dot_product_attention(q, q, q, key_padding_mask=torch.ones(1, 3) > 0)


def test_a_mode_sees_the_call():
    q = normal(2, 2, 3, 4)
    with use_kernels("auto"), Doubling():
        doubled = functional.scaled_dot_product_attention(q, q, q)
    torch.testing.assert_close(doubled, 2 * STOCK(q, q, q))


@pytest.mark.parametrize("factor", [1, 2])
def test_the_replacement_may_be_or_call_our_function(device, monkeypatch, factor):
    attend = functional.scaled_dot_product_attention
    q = normal(2, 2, 3, 8).to(device)
    expected = factor * attend(q, q, q).cpu()
    replacement = attend if factor == 1 else lambda *args: factor * attend(*args)
    monkeypatch.setattr(torch_functional, NAME, replacement)
    with use_kernels("auto"):
        for call in (replacement, attend):
            torch.testing.assert_close(call(q, q, q).cpu(), expected)
