"""Lets a backward pass be split in two, as the zero-bubble pipeline schedules do.

They find the inputs' gradients first, with a prehook that keeps the gradients that reach each node
with a weight. Then they drop the outputs, and later resume from those nodes for the weights.
Holding one of PyTorch's own nodes keeps it alive, but a Function's `ctx` does not own its node. So
here the gradients that a prehook is given own it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_ext._extension import bindings

Function = TypeVar("Function", bound=type[torch.autograd.Function])


class _OwningGradients(tuple[Tensor | None, ...]):
    node: object


def allow_split_backward(function: Function) -> Function:
    context_type: Any = getattr(function, "_backward_cls", None)
    if context_type is None:
        return function
    register = context_type.register_prehook

    def register_prehook(ctx: Any, hook: Callable[..., Any]) -> Any:
        def run(gradients: tuple[Tensor | None, ...]) -> Any:
            if torch.compiler.is_compiling():
                return hook(gradients)
            owning = _OwningGradients(gradients)
            owning.node = bindings.hold_running_node()
            result = hook(owning)
            return tuple(result) if result is owning else result

        return register(ctx, run)

    context_type.register_prehook = register_prehook
    return function
