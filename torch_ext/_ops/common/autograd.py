"""What the autograd Functions share."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_ext._ops.common.compiler import PLAIN_TYPES, save_dropout_seeds

Context = Any  # a Function's ctx, which takes any attribute
Gradients = tuple[Tensor | None, ...]

_library = torch.library.Library("torch_ext", "FRAGMENT")


def define_op(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Registers a differentiable op. Its body is a Function's `apply`, which export keeps whole."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def run(*arguments: object) -> Any:
        if type(arguments[0]) not in PLAIN_TYPES:
            save_dropout_seeds()
        return function(*arguments)

    _library.impl(name, run, "CompositeImplicitAutograd")
    op: Callable[..., Any] = getattr(torch.ops.torch_ext, name).default
    return op


def define_function(schema: str, function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`define_op` for a Function whose arguments are the op's.

    A call that nothing traces or transforms goes straight to autograd: the way through the
    dispatcher would be most of a short op's time.
    """
    op = define_op(schema, function.apply)
    apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def call(*arguments: object) -> Any:
        is_watched = (
            torch.compiler.is_compiling()
            or torch.overrides.has_torch_function(arguments)
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
        )
        return op(*arguments) if is_watched else apply(*arguments)

    return call


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def scatter(values: Iterable[Tensor], wanted: Iterable[bool]) -> Gradients:
    """Puts the gradients that an op returned in the places that wanted one."""
    remaining = iter(values)
    return tuple(next(remaining) if is_wanted else None for is_wanted in wanted)


def final_derivative(op: str) -> Callable[[Callable[..., Gradients]], Callable[..., Gradients]]:
    """Marks a backward pass whose results raise an error if they are differentiated in turn.

    torch's once_differentiable stays silent unless the incoming gradient requires one.
    """

    def refuse(_: object) -> NoReturn:
        raise RuntimeError(f"{op}: cannot be differentiated twice: it has no double backward")

    def decorate(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
        @functools.wraps(backward)
        def guarded(ctx: Context, *grad_outputs: Tensor) -> Gradients:
            gradients = backward(ctx, *grad_outputs)
            if torch.is_grad_enabled():
                for gradient in gradients:
                    if gradient is not None and gradient.grad_fn is not None:
                        gradient.grad_fn.register_prehook(refuse)
            return gradients

        return guarded

    return decorate
