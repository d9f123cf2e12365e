"""From what people pass to what the ops take. The ops check the result."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Indices = Tensor | Sequence[int]
MaybeFloat = TypeVar("MaybeFloat", float, float | None)


def as_indices(values: Indices) -> Tensor:
    """Lengths or group ends. A list becomes a tensor on the host, whatever the default device."""
    if isinstance(values, Tensor):
        return values
    return torch.tensor(values, device="cpu", dtype=None if len(values) else torch.int64)


def as_number(value: Tensor | float, dtype: torch.dtype | None = None) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, device="cpu", dtype=dtype)


def as_float(value: MaybeFloat) -> MaybeFloat:
    """A tensor in a number's place is read once, as it might change before backward."""
    return float(value) if isinstance(value, Tensor) else value


def as_scale(op: str, scale: MaybeFloat) -> MaybeFloat:
    """Like `as_float`, but refuses a learned temperature, which as a number would never learn."""
    if not isinstance(scale, Tensor):
        return scale
    if scale.requires_grad:
        raise TypeError(
            f"{op}: scale must be a number, but is a tensor that requires a gradient. "
            "To learn it, multiply the input by it and pass scale=1.0."
        )
    return float(scale)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def dropout_keys(like: Tensor, p: float, training: bool, uses: int = 1) -> Tensor | None:
    """Drawn by torch itself, so that seeds, checkpointing, CUDA graphs and the compiler see it."""
    if not (training and 0 < p <= 1 and uses > 0):
        return None
    return torch.randint(-(2**63), 2**63 - 1, (uses,), device=like.device)
