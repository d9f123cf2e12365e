"""Defines a differentiable op from its kernels, its formula and its sharding rule."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torch_ext._ops.common.autocast import without_autocast
from torch_ext._ops.common.compiler import PLAIN_TYPES, save_dropout_seeds
from torch_ext._ops.common.formula import (
    check_on_meta,
    is_transformed,
    map_tensors,
    needs_formula,
    tensors_in,
)
from torch_ext._ops.common.sharding import Sharding, is_sharded, run_sharded
from torch_ext._ops.common.split_backward import allow_split_backward

Context = Any  # a Function's ctx, which takes any attribute
Gradients = tuple[Tensor | None, ...]
Op = Callable[..., Any]

_library = torch.library.Library("torch_ext", "FRAGMENT")
_ORDINARY_TYPES = frozenset({*PLAIN_TYPES, type(None), bool, int, float, str, tuple, torch.dtype})


def register_composite(schema: str, body: Op) -> Any:
    """Registers an op that export keeps whole, and that autograd and vmap look into."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def run(*arguments: object) -> Any:
        if type(arguments[0]) not in PLAIN_TYPES:
            save_dropout_seeds()
        return body(*arguments)

    for key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
        _library.impl(name, run, key)
    return getattr(torch.ops.torch_ext, name).default


def define_op(
    schema: str,
    kernels: Op,
    formula: Op,
    sharding: Callable[..., Sharding],
    direct: Op | None = None,
) -> Op:
    """Registers a differentiable op, and returns the function by which to call it.

    `kernels` applies a Function, and `formula` gives the same results in ordinary PyTorch. Both
    take the op's arguments in order. `sharding` takes them by name, and gives DTensors' rule.
    `direct` is a quicker `kernels` for a call that nothing traces or transforms.
    """
    direct = direct or kernels

    def route(otherwise: Op, *arguments: Any) -> Any:
        tensors = tensors_in(arguments)
        if needs_formula(*tensors):
            check_on_meta(kernels, arguments)
            with without_autocast(tensors[0]):
                return formula(*arguments)
        if is_sharded(*tensors):
            named = dict(zip(names, arguments, strict=False))
            return run_sharded(call, named, sharding(**named))
        return otherwise(*arguments)

    # An exported program calls the op itself, so its body must choose too.
    op = register_composite(schema, functools.partial(route, kernels))
    names = [argument.name for argument in op._schema.arguments]

    def call(*arguments: Any) -> Any:
        # The way through the dispatcher would be most of a short op's time.
        is_ordinary = not (
            torch.compiler.is_compiling()
            or torch.overrides.has_torch_function(arguments)
            or is_transformed()
            or torch._C._is_tracing()
        ) and (_ORDINARY_TYPES.issuperset(map(type, arguments)) or _are_plain(arguments))
        if not is_ordinary:
            return route(op, *arguments)
        try:
            return direct(*arguments)
        except RuntimeError as error:
            # Autograd refuses to save an inference tensor, where PyTorch's ops often save only what
            # they made of it. Looking for one beforehand would slow every call.
            if "Inference tensors cannot be saved" not in str(error):
                raise
        return direct(*[map_tensors(_saveable, argument) for argument in arguments])

    return call


def define_function(
    schema: str,
    function: type[torch.autograd.Function],
    formula: Op,
    sharding: Callable[..., Sharding],
) -> Op:
    """`define_op` for a Function whose arguments are the op's."""
    allow_split_backward(function)
    apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return define_op(schema, function.apply, formula, sharding, direct=apply)


def _are_plain(arguments: tuple[Any, ...]) -> bool:
    return _ORDINARY_TYPES.issuperset(map(type, tensors_in(arguments)))


def _saveable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def scatter(values: Iterable[Tensor], wanted: Iterable[bool]) -> Gradients:
    """Puts the gradients that an op returned in the places that wanted one."""
    remaining = iter(values)
    return tuple(next(remaining) if is_wanted else None for is_wanted in wanted)
