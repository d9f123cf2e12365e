"""Fused training operators for PyTorch, on CUDA and the CPU."""

from torch_ext import _extension  # noqa: F401  # First, as it checks the build against torch.

# isort: split
from torch_ext import _stored, functional, integrations, nn, raw  # noqa: F401
from torch_ext._code_formats import hifloat8
from torch_ext._kernels import use_kernels
from torch_ext._patch import patch, unpatch

__all__ = ["functional", "hifloat8", "integrations", "nn", "patch", "raw", "unpatch", "use_kernels"]
__version__ = "0.2.0"
