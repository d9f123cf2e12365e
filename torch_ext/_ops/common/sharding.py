"""How an op's work may be divided among the ranks that hold a DTensor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_ext._ops.common.compiler import PLAIN_TYPES, untraced
from torch_ext._ops.common.formula import check_on_meta

# An axis is a direction along which the op's work is independent, such as the batch. These are the
# numbers of the axes that a tensor's first dimensions run along. None, or no entry, marks a
# dimension that every rank needs whole.
Axes = Sequence[int | None]


class Sharding(NamedTuple):
    """An op's sharding rule.

    Every rank needs all of an argument that lacks a sharded axis, or has size 1 along it, and the
    argument's gradient is then a partial sum. So is an output that lacks the axis.
    """

    inputs: dict[str, Axes]  # By name. The first with an axis has its size in the outputs.
    outputs: Sequence[Axes]
    seeds: str | None = None  # The argument that holds the dropout seeds.


def is_sharded(*tensors: object) -> bool:
    """Whether any of them is a DTensor, even a replicated one."""
    for tensor in tensors:
        if tensor is not None and type(tensor) not in PLAIN_TYPES and _is_dtensor(type(tensor)):
            return True
    return False


@untraced
def _is_dtensor(kind: type) -> bool:
    return any(base.__name__ == "DTensor" for base in kind.__mro__)


def run_sharded(op: Callable[..., Any], arguments: dict[str, Any], sharding: Sharding) -> Any:
    """Runs `op` on this rank's part of the arguments, in their order, and returns DTensors."""
    # PyTorch takes a second to import DTensor, but whoever has one has done so.
    from torch_ext._ops.common.dtensor import run_on_shards

    check_on_meta(op, list(arguments.values()))
    return run_on_shards(op, arguments, sharding)
