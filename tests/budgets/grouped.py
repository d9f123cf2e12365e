"""The work on which the grouped GEMMs are counted: whole tiles, with a K of 512."""

import torch

from tests.budgets.kinds import Work
from tests.budgets.rows import randn
from torch_ext import functional

GROUPS, SIDE, K = 2, 384, 512


def ends(tokens):
    return (torch.arange(1, GROUPS + 1) * tokens).to("sim")


def forward(transposed=False):
    x = randn(GROUPS * SIDE, K)
    weight = randn(GROUPS, SIDE, K).mT if transposed else randn(GROUPS, K, SIDE)
    group_ends = ends(SIDE)
    return Work(
        lambda: [functional.grouped_matmul(x, weight, group_ends)], [x, weight], GROUPS * SIDE**2
    )


def add(offset=0):
    """An addition counts as one write of `grad`. The operands are the other traffic."""
    x, dy, group_ends = randn(GROUPS * K, SIDE), randn(GROUPS * K, SIDE), ends(K)
    grad = randn(offset + GROUPS * SIDE**2, dtype=torch.float32)[offset:]
    return Work(lambda: [functional.grouped_matmul_add_(grad, x, dy, group_ends)], [], grad.numel())
