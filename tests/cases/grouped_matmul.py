"""Grouped matmul, grouped matmul-add and GroupedLinear."""

from functools import partial
from itertools import pairwise

import torch

from tests.support.case import Case
from tests.support.data import accumulation_type, normal
from torch_ext import functional, nn


def spans(group_ends):
    return [slice(start, end) for start, end in pairwise([0, *group_ends.tolist()])]


def reference(x, weight, group_ends, bias=None):
    y = x.new_zeros(len(x), weight.shape[-1])
    for group, rows in enumerate(spans(group_ends)):
        y[rows] = x[rows] @ weight[group] + (0 if bias is None else bias[group])
    return y


def add_reference(grad, x, dy, group_ends):
    x, dy = x.to(grad.dtype), dy.to(grad.dtype)
    return grad + torch.stack([x[rows].T @ dy[rows] for rows in spans(group_ends)])


def functional_call(dtype, batch=3, *, trailing=0, k=16, n=24, counts=None):
    inputs = _routed(dtype, batch, counts, trailing, k)
    inputs["weight"] = normal(len(inputs["group_ends"]), k, n, dtype=dtype, std=max(k, 1) ** -0.5)
    ours = partial(functional.grouped_matmul, allow_trailing=trailing > 0)
    return Case(ours, reference, inputs, dtype, sum_lengths=_sum_lengths(inputs, k, n))


def linear(dtype, batch=3, *, trailing=0, k=16, n=24, counts=None, bias=True):
    inputs = _routed(dtype, batch, counts, trailing, k)
    groups = len(inputs["group_ends"])
    layer = nn.GroupedLinear(groups, k, n, bias)

    def ours(x, group_ends, **parameters):
        keywords = {"allow_trailing": trailing > 0}
        return torch.func.functional_call(layer, parameters, (x, group_ends), keywords)

    def linear_reference(weight, **rest):
        return reference(weight=weight.mT, **rest)

    inputs |= {name: value.to(dtype) for name, value in layer.state_dict().items()}
    return Case(ours, linear_reference, inputs, dtype, sum_lengths=_sum_lengths(inputs, k, n))


def add(dtype, batch=3, *, trailing=0, k=16, n=24, counts=None, draw=normal):
    """Judged as an fp32 op, since nothing may be rounded to 16 bits on the way."""
    inputs = _routed(dtype, batch, counts, trailing, k, draw)
    opmath = accumulation_type(dtype)
    inputs["dy"] = draw(len(inputs["x"]), n, dtype=dtype)
    inputs["grad"] = draw(len(inputs["group_ends"]), k, n, dtype=opmath)
    ours = partial(functional.grouped_matmul_add_, allow_trailing=trailing > 0)
    case = Case(ours, add_reference, inputs, opmath, differentiable=False, writes=("grad",))
    return case.but(sum_lengths={"output0": _largest_group(inputs)})


def _sum_lengths(inputs, k, n):
    return {"output0": k, "grad_x": n, "grad_weight": _largest_group(inputs)}


def _largest_group(inputs):
    return max(rows.stop - rows.start for rows in spans(inputs["group_ends"]))


def _routed(dtype, batch, counts, trailing, k, draw=normal):
    counts = (2 * batch, 0, batch, 3 * batch) if counts is None else counts
    x = draw(sum(counts) + trailing, k, dtype=dtype)
    return {"x": x, "group_ends": torch.tensor(counts).cumsum(0)}
