"""Attention goes through PyTorch's function whenever something has wrapped that."""

from functools import partial

import torch
from torch.nn import functional as torch_functional

from torch_ext import use_kernels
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
