"""What our ops need from torch.compile, without importing it: that takes seconds."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

# Any other type is a subclass, such as the fake and functional tensors of a trace.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def untraced(function: Function) -> Function:
    """torch.compile calls `function` while it compiles, and keeps the result as a constant.

    The arguments are numbers, devices, types and named tuples of them, and the compiled graph is
    guarded on their values. The result is a number or a plain tuple of numbers.
    """

    def evaluate(*arguments: Any) -> Any:
        return function(*map(_from_constant, arguments))

    # All that torch.compiler.assume_constant_result does, which would import Dynamo.
    evaluate._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return evaluate(*[_to_constant(argument) for argument in arguments])
        return function(*arguments)

    return cast(Function, call)


def _to_constant(value: Any) -> Any:
    """Dynamo cannot pass a named tuple to such a function, so its type travels as a first item."""
    if isinstance(value, tuple):
        return (type(value), *[_to_constant(item) for item in value])
    if isinstance(value, int):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def _from_constant(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    kind, *items = value
    return kind(*map(_from_constant, items))


def save_dropout_seeds() -> None:
    """Makes compiled forward passes save our dropout seeds for backward. Call it while tracing.

    With an `activation_memory_budget` below 1, the partitioner would draw a seed again in backward,
    and so use another mask. At 0 it ignores the marks on nodes, so its choice is amended instead.
    """
    if (partitioners := sys.modules.get("torch._functorch.partitioners")) is not None:
        _amend(partitioners)


@functools.cache
def _amend(partitioners: Any) -> None:
    choose = partitioners.choose_saved_values_set

    @functools.wraps(choose)
    def choose_seeds_too(joint_graph: torch.fx.Graph, *args: Any, **kwargs: Any) -> Any:
        saved = choose(joint_graph, *args, **kwargs)
        seeds = [seed for node in joint_graph.nodes for seed in _dropout_seeds_of(node)]
        return list(dict.fromkeys([*saved, *seeds])) if seeds else saved

    partitioners.choose_saved_values_set = choose_seeds_too


def _dropout_seeds_of(node: Any) -> list[Any]:
    """They go by several names in the ops' schemas, which stored programs keep from changing."""
    if getattr(node.target, "namespace", None) != "torch_ext":
        return []
    named = zip(node.target._schema.arguments, node.args, strict=False)
    return [
        value
        for argument, value in named
        if argument.name in ("seeds", "dropout_key", "keys", "key")
        and value is not None
        and value.meta["val"].dtype == torch.int64
    ]
