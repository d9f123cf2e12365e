"""The work on which the row kernels are counted."""

from dataclasses import replace
from functools import partial

import torch

import torch_ext
from tests.budgets.kinds import Work
from torch_ext import functional

ELEMENTS = 2**18  # enough that each block of a persistent kernel walks several rows


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("sim", dtype)


def matrix(cols, dtype=torch.bfloat16):
    return randn(max(ELEMENTS // cols, 64), cols, dtype=dtype)


def one_pass(function, leaves, backward):
    """Either pass of a function whose only full-size inputs are `leaves`."""
    if not backward:
        return Work(lambda: [function()], leaves, function().numel())
    for leaf in leaves:
        leaf.requires_grad_()
    out = function()
    grad = randn(*out.shape, dtype=out.dtype)
    return Work(lambda: torch.autograd.grad(out, leaves, grad), [grad, *leaves], out.numel())


def swiglu(backward=False, dtype=torch.bfloat16, packed=False):
    if packed:
        x = matrix(2 * 768, dtype)
        return one_pass(lambda: functional.swiglu_packed(x), [x], backward)
    input, gate = matrix(768, dtype), matrix(768, dtype)
    return one_pass(lambda: functional.swiglu(input, gate=gate), [input, gate], backward)


def rms_norm(cols, backward=False, dtype=torch.bfloat16):
    x, gamma = matrix(cols, dtype), randn(cols, dtype=dtype)
    return one_pass(lambda: functional.rms_norm(x, cols, gamma), [x], backward)


def rms_norm_backward_quant(cols, to=torch.int8, rowwise=False):
    dy, x, gamma = matrix(cols), matrix(cols), randn(cols)
    arguments = (dy, x, functional.rms_norm_forward(x, gamma, 1e-6)[1], gamma)

    def run():
        if rowwise:
            return functional.rms_norm_backward_quant_rowwise(*arguments, dst_type=to)[:1]
        return functional.rms_norm_backward_quant(*arguments, 1 / 32, dst_type=to)[:1]

    return Work(run, [dy, x], x.numel())


def dequantize():
    codes = torch.randint(-128, 128, (ELEMENTS,), dtype=torch.int8).to("sim")
    return Work(
        lambda: [functional.dequantize(codes, 0.1, dtype=torch.bfloat16)], [codes], ELEMENTS
    )


def softmax_dropout(cols, backward=False, dtype=torch.bfloat16, causal=False):
    """Under a padding mask, or a causal one, whose hidden half need only be written."""
    scores = randn(cols, cols, dtype=dtype) if causal else matrix(cols, dtype)
    padding = None if causal else (torch.arange(cols) >= 0.7 * cols)[None].to("sim")
    work = one_pass(
        lambda: functional.softmax_dropout(scores, padding, 0.1, is_causal=causal),
        [scores],
        backward,
    )
    return replace(work, least_bytes=scores.nbytes * (1 + len(work.inputs) / (1 + causal)))


def residual_norm(cols, backward=False, residual_type=torch.bfloat16, p=0.1, is_layer_norm=True):
    """A pre-norm in training: forward writes the total, and backward reads it and its gradient."""
    leaves = [matrix(cols).requires_grad_(), matrix(cols, residual_type).requires_grad_()]
    weights = [randn(cols, dtype=residual_type).requires_grad_() for _ in range(1 + is_layer_norm)]
    norm = functional.dropout_add_layer_norm if is_layer_norm else functional.dropout_add_rms_norm
    forward = partial(norm, *leaves, *weights, p, prenorm=True)
    if not backward:
        return Work(forward, leaves, leaves[0].numel())
    out, total = forward()
    fed = [matrix(cols, residual_type) for _ in range(2)]
    # Without dropout the two gradients are one tensor.
    wanted = leaves[p == 0 :]
    return Work(lambda: torch.autograd.grad([out, total], wanted, fed), [total, *fed], out.numel())


def norm_and_residual(tensors, backward=False):
    """An attention block, of whose input and output a kernel moves `tensors` in all."""
    x = randn(2, 128, 256)
    block = torch_ext.nn.SelfMultiheadAttn(256, 4, 0.1, include_norm_add=True).to("sim", x.dtype)
    work = one_pass(lambda: block(x, x, x)[0], [x], backward)
    return replace(work, least_bytes=tensors * x.nbytes)
