"""The work on which the attention kernels are counted. An element is a score."""

import torch

from tests.budgets.kinds import Work
from tests.budgets.rows import one_pass, randn
from tests.cases.varlen import offsets_of
from torch_ext import functional

LENGTH = 512


def core(backward=False, head_size=64, p=0.0, bias=None):
    qkv = [randn(1, 1, LENGTH, head_size) for _ in range(3)]

    def attend():
        return functional.scaled_dot_product_attention(*qkv, bias, p)

    work = one_pass(attend, qkv, backward)
    # The main backward kernel reads four tensors and writes two.
    return Work(work.run, work.inputs, LENGTH**2, (6 if backward else 4) * qkv[0].nbytes)


def learned_bias():
    return core(backward=True, p=0.1, bias=randn(1, 1, LENGTH, LENGTH).requires_grad_())


def packed(backward=False):
    """The work of `core`, twice over, so that the two can be compared."""
    qkv = [randn(2 * LENGTH, 1, 64) for _ in range(3)]
    offsets = offsets_of([LENGTH] * 2).to("sim")

    def attend():
        return functional.varlen_attn(*qkv, offsets, offsets, LENGTH, LENGTH, dropout_p=0.1)

    work = one_pass(attend, qkv, backward)
    return Work(work.run, work.inputs, 2 * LENGTH**2, (6 if backward else 4) * qkv[0].nbytes)


def block_masks():
    qkv = [randn(1, 1, LENGTH, 8) for _ in range(3)]
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril().to("sim")

    def run():
        functional.scaled_dot_product_attention(*qkv, mask)
        return []

    return Work(run, [mask], LENGTH**2)
