"""Which grouped products go to PyTorch's `grouped_mm`, and which read their ends on the host."""

from typing import Any

import torch
from torch import Tensor

from torch_ext._extension import bindings
from torch_ext._ops.common.backends import gpu_of, may_use_pytorch
from torch_ext._ops.common.compiler import untraced
from torch_ext._ops.grouped.backends import TABLE, GroupedCall

_OP = "grouped_matmul"


def uses_grouped_mm(x: Tensor, weight: Tensor, has_bias: bool, allow_trailing: bool) -> bool:
    """For forward and the input's gradient. `weight` is `[G, K, N]`, or its transpose."""
    gpu = gpu_of(_OP, x.device)
    if gpu is None or not may_use_pytorch(x, weight) or x.dim() != 2 or weight.dim() != 3:
        return False
    is_compiling = torch.compiler.is_compiling()
    groups, first, second = weight.shape
    call = GroupedCall(
        gpu=gpu,
        dtype=x.dtype,
        groups=groups,
        in_features=x.shape[1],
        out_features=second if first == x.shape[1] else first,
        rows=None if is_compiling else x.shape[0],
        has_bias=has_bias,
        allows_trailing=bool(allow_trailing),
    )
    return _decide(x.device, call)


@untraced
def _decide(device: torch.device, call: GroupedCall) -> bool:
    return TABLE.decide(_OP, device, call)


def overload_for(op: Any, x: Tensor, group_ends: Tensor) -> Any:
    """The overload that keeps the call out of a compiler's CUDA graphs, if it must stay out."""
    reads_host = not x.is_cpu and (group_ends.is_cpu or _takes_general_path(x.device, x.dtype))
    return op.reads_host if reads_host else op.default


@untraced
def _takes_general_path(device: torch.device, dtype: torch.dtype) -> bool:
    gpu = gpu_of(_OP, device)
    return gpu is not None and not bindings.has_tensor_core_kernels(gpu.target, dtype)
