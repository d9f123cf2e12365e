"""The ways in which other code gets between a caller and PyTorch's attention function."""

import inspect
import sys
from typing import Any

import torch

from torch_ext._ops.common.compiler import untraced


def is_replaced() -> bool:
    """Whether `torch.nn.functional` holds another function under that name."""
    builtin = torch._C._nn.scaled_dot_product_attention
    return torch.nn.functional.scaled_dot_product_attention is not builtin


def is_inside_replacement() -> bool:
    """Whether the replacement is our function or has called it, and so must not be called again."""
    function: Any = torch.nn.functional.scaled_dot_product_attention
    if getattr(function, "__module__", None) == "torch_ext._ops.attention.function":
        return True
    if torch.compiler.is_dynamo_compiling():  # which has no frames to show
        return False
    while hasattr(function, "func"):  # a functools.partial
        function = function.func
    code = getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


@untraced
def is_intercepted(counts_unknown_modes: bool) -> bool:
    """By a TorchFunctionMode, or by the handlers that context parallelism gives to DTensor."""
    if torch._C._len_torch_function_stack():
        for mode in torch.overrides._get_current_function_mode_stack():
            module = type(mode).__module__
            # PyTorch's other modes only trace, or set the default device.
            if module.startswith("torch.distributed."):
                return True
            if counts_unknown_modes and not module.startswith("torch."):
                return True
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor is None:
        return False
    handlers = getattr(getattr(dtensor, "_op_dispatcher", None), "_custom_op_handlers", ())
    return torch.ops.aten._scaled_dot_product_flash_attention.default in handlers
