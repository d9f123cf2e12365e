"""When an op's plain formula stands in for its kernels.

A formula is a few lines of ordinary PyTorch that compute what the op does, so whatever works on
PyTorch's own ops works on it.
"""

import sys

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_ext._ops.common.compiler import PLAIN_TYPES, untraced

# PyTorch's subclasses that can run our ops: those of a trace, the result of a collective that has
# not been waited for, and DTensor. They go by name, as importing some of them takes seconds.
_SERVED_SUBCLASSES = ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor", "DTensor")


def needs_formula(*tensors: object) -> bool:
    """Whether no kernel of ours can serve a call on these tensors, of which any may be None.

    That is so under `torch.func`, in forward mode, in an ONNX export, for the proxies of
    `torch.fx`, and for a subclass that defines PyTorch's ops in its own way.
    """
    for tensor in tensors:
        if tensor is not None and type(tensor) not in PLAIN_TYPES and _is_foreign(type(tensor)):
            return True
    return _state_needs_formula()


def is_transformed() -> bool:
    """Whether a transform of `torch.func` or a level of forward mode is open."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether the call is being compiled, exported or traced, and so must read no values."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def is_exporting_to_onnx() -> bool:
    # PyTorch's own answer takes microseconds, and would import torch.onnx.
    return is_traced() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


@untraced
def _state_needs_formula() -> bool:
    return is_transformed() or is_exporting_to_onnx()


@untraced
def _is_foreign(kind: type) -> bool:
    if not issubclass(kind, Tensor):
        return issubclass(kind, torch.fx.Proxy)
    for base in kind.__mro__:
        if base.__module__.startswith("torch.") and base.__name__ in _SERVED_SUBCLASSES:
            return False
    overriding = (base for base in kind.__mro__ if base not in PLAIN_TYPES)
    return any({"__torch_dispatch__", "__torch_function__"} & set(vars(b)) for b in overriding)
