"""When and how an op's plain formula stands in for its kernels.

A formula is a few lines of ordinary PyTorch that compute what the op does, so whatever works on
PyTorch's own ops works on it. It takes the op's arguments, which have been checked and cast.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_ext._ops.common.autocast import without_autocast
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


def backward_needs_formula(*grad_outputs: Tensor | None) -> bool:
    """Whether a backward pass must be differentiable in turn, or else cannot run our kernels."""
    return torch.is_grad_enabled() or gradients_need_formula(*grad_outputs)


def gradients_need_formula(*grad_outputs: Tensor | None) -> bool:
    """`needs_formula` for a backward pass, whose gradients `is_grads_batched` may have batched."""
    if torch.compiler.is_dynamo_compiling():
        return False
    for grad in grad_outputs:
        if grad is None:
            continue
        if type(grad) is not Tensor and _is_foreign(type(grad)):
            return True
        if torch._C._functorch.is_legacy_batchedtensor(grad):
            return True
    return is_transformed()


def formula_gradients(
    formula: Callable[..., Any],
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    *grad_outputs: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """A backward pass by way of `formula(*inputs)`. It has a graph if grad mode is on.

    `inputs` are the Function's first arguments, as it saved them, and `wanted` is its
    `ctx.needs_input_grad`. The result has an item for each of `wanted`.
    """
    has_graph = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast(tensors_in(inputs)[0]):
        # Views, so that a tensor that is passed twice gets each of its gradients once.
        views = {i: inputs[i].view_as(inputs[i]) for i, is_wanted in enumerate(wanted) if is_wanted}
        outputs = formula(*[views.get(i, value) for i, value in enumerate(inputs)])
        pairs = zip(
            [outputs] if isinstance(outputs, Tensor) else outputs, grad_outputs, strict=True
        )
        fed = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
        gradients = torch.autograd.grad(
            [out for out, _ in fed],
            list(views.values()),
            [grad for _, grad in fed],
            create_graph=has_graph,
            materialize_grads=True,
        )
    found = dict(zip(views, gradients, strict=True))
    return tuple(found.get(i) for i in range(len(wanted)))


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    """The tensors among an op's arguments, and in those that are lists."""
    items = [x for value in arguments for x in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], argument: Any) -> Any:
    if isinstance(argument, list):
        return [map_tensors(function, item) for item in argument]
    return function(argument) if isinstance(argument, Tensor) else argument


def check_on_meta(op: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Runs an op's checks of ranks, sizes and types, on tensors that it could not take itself."""
    if is_traced() or any(tensor.is_nested for tensor in tensors_in(arguments)):
        return
    # Out of sight of transforms, and of modes such as FlopCounterMode.
    with _outside_transforms(), torch._C._DisableTorchDispatch():
        op(*[map_tensors(_like_on_meta, argument) for argument in arguments])


def _like_on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _outside_transforms() -> Any:
    if not torch._C._are_functorch_transforms_active():
        return contextlib.nullcontext()
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def check_values(holds: Tensor, message: str) -> None:
    """A formula's check of lengths or ends. Like a kernel's, it does not wait for a GPU."""
    if not is_traced():
        with _outside_transforms():
            torch._assert_async(torch.func.debug_unwrap(holds).all(), message)
