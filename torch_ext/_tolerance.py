"""The tolerance rule, by which the self-check and the test suite judge every inexact result."""

import math

import torch
from torch import Tensor


class LooseBoundError(ValueError):
    """The data leave a bound so wide that it would pass a plainly wrong result."""


def largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


def allowed_error(
    exact: Tensor,
    plain: Tensor,
    dtype: torch.dtype,
    *,
    sum_length: int = 0,
    cancelling: Tensor | None = None,
) -> float:
    """The bound on a result's largest error: twice plain PyTorch's, plus roundings at its scale.

    `exact` is the reference in float64, and `plain` is PyTorch's result in `dtype`. The scale is
    the largest value of `exact`. For a result that cancels to zero it is the largest of
    `cancelling`, the terms that cancel. `sum_length` is for a result that BLAS sums: the number of
    terms in an element.

    Raises `LooseBoundError` if zeros, or a result 10% too small, would pass.
    """
    scale = largest(exact)
    if cancelling is not None and cancelling.any():
        remainder, scale = scale, largest(cancelling)
        if remainder > scale / 10:
            raise LooseBoundError(f"at {remainder:.3g}, it does not cancel terms of {scale:.3g}")
    elif not exact.to(plain.dtype).any():
        return scale  # The right result is all zeros, and nothing else is this close.
    allowed = 2 * largest(plain.double() - exact) + _relative_slack(dtype, sum_length) * scale
    if not allowed < scale / 10:
        raise LooseBoundError(f"a bound of {allowed:.3g} is 10% or more of its scale, {scale:.3g}")
    return allowed


def _relative_slack(dtype: torch.dtype, sum_length: int) -> float:
    """One eps for 16-bit types and eight for the others, or more for a long sum.

    The least accurate order that BLAS may take adds n terms one by one. Each addition rounds by at
    most eps / 2 of the running sum, with a standard deviation of at most eps / sqrt(12) of it.
    Independent errors add in squares, so sqrt(n) * eps is at least 3.4 standard deviations of the
    total. That eps is the accumulator's, which is float32 for 16-bit types.
    """
    roundings = (1 if dtype.itemsize == 2 else 8) * torch.finfo(dtype).eps
    accumulator = torch.promote_types(dtype, torch.float32)
    return max(roundings, math.sqrt(sum_length) * torch.finfo(accumulator).eps)
