"""Masked softmax with dropout."""

import torch
from torch import Tensor

from torch_ext._extension import ops
from torch_ext._ops.common.arguments import (
    as_float,
    as_scale,
    check_optional_tensors,
    check_tensors,
    dropout_seeds,
)
from torch_ext._ops.common.autograd import (
    Context,
    Gradients,
    define_function,
    final_derivative,
    scatter,
)

_forward = ops.softmax_dropout_forward.default  # Looked up once: a tiny call would notice.


class _SoftmaxDropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        scores: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        p: float,
        scale: float,
        is_causal: bool,
    ) -> Tensor:
        results: list[Tensor] = _forward(scores, mask, seed, p, scale, is_causal)
        out, stats = results
        ctx.save_for_backward(stats, scores, mask, seed)
        ctx.p, ctx.scale, ctx.is_causal = p, scale, is_causal
        return out

    @staticmethod
    @final_derivative("softmax_dropout")
    def backward(ctx: Context, grad_out: Tensor) -> Gradients:
        stats, scores, mask, seed = ctx.saved_tensors
        _, wants_mask_grad, *others = ctx.needs_input_grad
        gradients = ops.softmax_dropout_backward.default(
            grad_out, stats, scores, mask, seed, ctx.p, ctx.scale, ctx.is_causal, wants_mask_grad
        )
        return scatter(gradients, (True, wants_mask_grad, *others))


_softmax_dropout = define_function(
    "softmax_dropout(Tensor scores, Tensor? mask, Tensor? key, float p, float scale, "
    "bool is_causal) -> Tensor",
    _SoftmaxDropout,
)


def softmax_dropout(
    scores: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    *,
    scale: float = 1.0,
    is_causal: bool = False,
) -> Tensor:
    """`dropout(softmax(scale * scores + mask))` over the last dimension, with no stored mask.

    Args:
        scores (Tensor): `[..., keys]`, in fp16, bf16, fp32 or fp64.
        mask (Tensor, optional): Has the rank of `scores`, and broadcasts to its shape. In a bool or
            uint8 mask, **non-zero hides**. A mask in fp32 or the type of `scores` is added.
        p (float): The chance that a probability is dropped, from 0 to 1. The others are multiplied
            by 1 / (1 - p), and p = 1 gives zeros.
        training (bool): False turns dropout off.
        scale (float): Multiplies the scores, and not the mask.
        is_causal (bool): If True, row i of the last two dimensions sees only columns 0 to i. It
            combines with `mask`.

    Returns:
        The probabilities, with the shape and type of `scores`. A wholly hidden row gives zeros.

    Example:
        >>> hidden = torch.tensor([[False, False, True], [True, True, True]])
        >>> torch_ext.functional.softmax_dropout(torch.ones(2, 3), hidden).tolist()
        [[0.5, 0.5, 0.0], [0.0, 0.0, 0.0]]
    """
    check_tensors("softmax_dropout", scores=scores)
    check_optional_tensors("softmax_dropout", mask=mask)
    scale, p = as_scale("softmax_dropout", scale), as_float(p)
    seed = dropout_seeds(scores, p, training)
    out: Tensor = _softmax_dropout(scores, mask, seed, p, scale, is_causal)
    return out
