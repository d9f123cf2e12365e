"""The overloads `reads_host`, for calls whose lengths or group ends the host reads.

They are tagged `cudagraph_unsafe`. Their indices may lie on the host beside a GPU's operands, which
fake tensors refuse unless the op has a rule of its own.
"""

import functools
from typing import Any

import torch
from torch import Tensor


def allow_host_indices(*ops: Any) -> None:
    """Gives each op's overload `reads_host` that rule."""
    for op in ops:
        torch.library.register_fake(op.reads_host, functools.partial(_with_indices_moved, op))


def _with_indices_moved(op: Any, first: Tensor, *rest: object) -> Any:
    def moved(value: object) -> object:
        is_index = isinstance(value, Tensor) and value.is_cpu and not value.is_floating_point()
        return value.to(first.device) if is_index else value  # type: ignore[attr-defined]

    return op.default(first, *map(moved, rest))
