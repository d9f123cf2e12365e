"""What FlopCounterMode counts for our ops.

As in PyTorch: two for each multiply-add of a matrix product, with no discount for masks or lengths.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.flop_counter import register_flop_formula

Shape = Sequence[int]
Formula = Callable[..., int]


def flop_formula(*ops: Any, takes_tensors: bool = False) -> Callable[[Formula], Formula]:
    """The decorated function gets each op's arguments by name, by default tensors' shapes only."""

    def decorate(formula: Formula) -> Formula:
        for op in ops:
            register_flop_formula(op, get_raw=takes_tensors)(_by_name(op, formula))
        return formula

    return decorate


def _by_name(op: Any, formula: Formula) -> Formula:
    def count(*values: Any, **keywords: Any) -> int:
        names = (argument.name for argument in op.default._schema.arguments)
        return formula(**dict(zip(names, values, strict=False)), **keywords)

    return count
