"""The overloads `reads_host`, for calls whose lengths or group ends the host reads.

They are tagged `cudagraph_unsafe`. Their indices may lie on the host beside a GPU's operands, which
fake tensors refuse unless the op has a rule of its own. This is that rule.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_ext._extension import ops


def _with_indices_moved(op: Any, first: Tensor, *rest: object) -> Any:
    def moved(value: object) -> object:
        is_index = isinstance(value, Tensor) and value.is_cpu and not value.is_floating_point()
        return value.to(first.device) if is_index else value  # type: ignore[attr-defined]

    return op.default(first, *map(moved, rest))


for _op in (
    ops.lstm_forward,
    ops.lstm_backward,
    ops.grouped_matmul_forward,
    ops.grouped_weight_grad,
    ops.grouped_bias_grad,
    ops.grouped_matmul_add_,
):
    torch.library.register_fake(_op.reads_host, functools.partial(_with_indices_moved, _op))
