"""Masked softmax-dropout."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.case import DROPOUT_SEED, Case, through_autograd
from tests.support.data import accumulation_type, additive_mask, hiding_mask, normal
from torch_ext import functional, raw


def masked_softmax(scores, *masks, is_causal=False):
    """A float mask is added and any other hides. A row with nothing visible gives zeros."""
    dtype = scores.dtype
    if is_causal:
        masks = (*masks, torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1))
    for mask in masks:
        if mask is not None and mask.is_floating_point():
            scores = scores + mask
        elif mask is not None:
            scores = scores.masked_fill(mask != 0, -torch.inf)
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(dtype)


class FirstSoftmaxTerm(TorchDispatchMode):
    """Softmax's gradient is P dP - P sum(P dP). In this mode it is P dP."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._softmax_backward_data.default:
            return args[0] * args[1]
        return op(*args, **kwargs or {})


def cancelling_in_softmax(case, *names):
    """Says that the two terms of softmax's gradient cancel in the results `names`.

    They do for whatever shifts all scores of a row alike, and where every row is one-hot.
    """

    def terms(case, device):
        with FirstSoftmaxTerm():
            exact, _ = case.references(device)
        return {name: exact[name] for name in names}

    return case.but(cancelling=terms)


def with_huge_mask(case, name, mask):
    """The reference adds `mask` in fp32. In fp16 it would lose the scores, and be no measure."""

    def reference(**inputs):
        opmath = inputs[name].to(accumulation_type(inputs[name].dtype))
        return case.reference(**inputs | {name: opmath})

    return case.with_inputs(**{name: mask}).but(reference=reference)


def dropout(values, keep, p):
    if keep is None:
        return values
    return values * keep / (1 - p) if p < 1 else values * 0


def recover_mask(shape, p, device):
    """Equal scores have no zero probability, so every zero is a drop."""
    torch.manual_seed(DROPOUT_SEED)
    return functional.softmax_dropout(torch.zeros(shape, device=device), p=p).cpu() != 0


def functional_call(
    dtype, batch=3, *, width=40, shape=None, mask=None, p=0.0, training=True, **options
):
    shape = shape or (batch, 2, 5, width)

    def reference(scores, mask=None, keep=None):
        scaled = scores * options.get("scale", 1.0)
        return dropout(masked_softmax(scaled, mask, is_causal=options.get("is_causal")), keep, p)

    inputs = {"scores": normal(*shape, dtype=dtype, std=2)}
    if mask == "additive":
        inputs["mask"] = additive_mask(shape[0], 1, *shape[2:], dtype=dtype)
    elif mask == "padding":
        inputs["mask"] = hiding_mask(shape[0], *[1] * (len(shape) - 2), shape[-1])
    ours = partial(functional.softmax_dropout, p=p, training=training, **options)
    case = Case(ours, reference, inputs, dtype)
    if p and training:
        return case.but(recover_masks=lambda device: {"keep": recover_mask(shape, p, device)})
    return case


def raw_forward(input, pad_mask, *, heads, p, additive, training=True):
    forward = (
        raw.additive_mask_softmax_dropout_forward if additive else raw.mask_softmax_dropout_forward
    )
    return forward(pad_mask is not None, training, heads, input, pad_mask, p)


def raw_backward(dout, probabilities, keep, pad_mask, *, heads, p, additive):
    shared = (pad_mask is not None, heads, dout, probabilities, keep)
    if additive:
        return raw.additive_mask_softmax_dropout_backward(*shared, p)
    return raw.mask_softmax_dropout_backward(*shared, pad_mask, p)


def raw_pair(dtype, batch=3, *, heads=2, queries=5, width=40, mask=None, p=0.0, additive=None):
    """Returns Pd and P."""
    options = {"heads": heads, "p": p, "additive": additive or mask == "additive"}

    def step(input, pad_mask=None):
        dropped, keep, probabilities = raw_forward(input, pad_mask, **options)

        def backward(dout, _):
            return {"input": raw_backward(dout, probabilities, keep, pad_mask, **options)}

        return [dropped, probabilities], backward

    def reference(input, pad_mask=None, keep=None):
        per_head = None if pad_mask is None else pad_mask.repeat_interleave(heads, 0)[:, None]
        probabilities = masked_softmax(input, per_head)
        return dropout(probabilities, keep, p), probabilities.detach()

    def returned_mask(device):
        torch.manual_seed(DROPOUT_SEED)
        _, keep, _ = raw_forward(inputs["input"].to(device), None, **options)
        return {"keep": keep.cpu()}

    inputs = {"input": normal(batch * heads, queries, width, dtype=dtype, std=2)}
    if mask == "additive":
        inputs["pad_mask"] = additive_mask(batch, width, dtype=dtype)
    elif mask == "padding":
        inputs["pad_mask"] = hiding_mask(batch, width)
    case = Case(through_autograd(step), reference, inputs, dtype, constants=("pad_mask",))
    return case.but(recover_masks=returned_mask) if p else case
