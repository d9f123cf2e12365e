"""Fused training operators for PyTorch, on CUDA and the CPU."""

from torch_ext import _extension  # noqa: F401  # First, as it checks the build against torch.

# isort: split
from torch_ext import _stored, functional, integrations, nn, raw  # noqa: F401
from torch_ext._code_formats import hifloat8
from torch_ext._kernels import use_kernels
from torch_ext._ops.attention import flops as _flops  # noqa: F401
from torch_ext._ops.common import host_reads as _host_reads  # noqa: F401
from torch_ext._ops.lstm import dynamo as _dynamo  # noqa: F401
from torch_ext._patch import patch

__all__ = ["functional", "hifloat8", "integrations", "nn", "patch", "raw", "use_kernels"]
