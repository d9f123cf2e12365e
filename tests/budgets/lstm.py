"""The work on which the persistent LSTM is counted. An element is one step of one cell."""

import torch

import torch_ext
from tests import simulator
from tests.budgets.kinds import Work
from tests.budgets.rows import randn

STEPS, UNITS = 16, 256


def one_slice(batch, backward=False):
    """On a GPU that holds one CTA group, so that the batch is the size of the slice."""
    layer = torch_ext.nn.LSTM(8, UNITS).to("sim", torch.bfloat16)
    x, grad = randn(STEPS, batch, 8), randn(STEPS, batch, UNITS)

    def one_cta_group():
        return simulator.limits(multiprocessors=UNITS // 16, blocks_per_multiprocessor=1)

    def forward():
        with one_cta_group(), torch_ext.use_kernels("own"):
            return [layer(x)[0]]

    if not backward:
        return Work(forward, [layer.weight_hh_l0], grad.numel())
    (output,) = forward()

    def run():
        with one_cta_group():
            torch.autograd.grad(output, layer.weight_hh_l0, grad)
        return []

    return Work(run, [layer.weight_hh_l0, grad], grad.numel())
