"""Which calls no kernel can serve."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

from torch_ext._ops.common.formula import needs_formula


class Tagged(torch.Tensor):
    pass


class TaggedParameter(torch.nn.Parameter):
    pass


class Overriding(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


def marked(x):
    """Adds 1 if the formula is needed."""
    return x + needs_formula(None, x)


class Marked(torch.nn.Module):
    def forward(self, x):
        return marked(x)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (torch.Tensor.clone, False),
        (torch.nn.Parameter, False),
        (TaggedParameter, False),
        (lambda x: x.as_subclass(Tagged), False),
        (FakeTensorMode().from_tensor, False),
        (lambda x: x.as_subclass(Overriding), True),
        (lambda x: TwoTensor(x, x), True),
        (lambda _: torch.fx.Proxy(torch.fx.Graph().placeholder("x")), True),
    ],
)
def test_by_class(make, expected):
    assert needs_formula(torch.ones(2), None, make(torch.ones(2))) is expected


def in_forward_mode(x):
    with forward_ad.dual_level():
        return marked(x)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_by_transform(is_compiled):
    def run(function, x):
        torch.compiler.reset()
        return (
            torch.compile(function, backend="eager", fullgraph=True) if is_compiled else function
        )(x)

    x = torch.zeros(1)
    assert run(marked, x) == 0
    assert run(marked, TwoTensor(x, x.clone())).a == 1
    assert run(torch.vmap(marked), x) == 1
    assert run(in_forward_mode, x) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_kernels(strict):
    x = torch.zeros(1)
    assert torch.export.export(Marked(), (x,), strict=strict).module()(x) == 0
