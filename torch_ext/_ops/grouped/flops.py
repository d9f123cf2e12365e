"""The FLOPs of the grouped products."""

import math
from typing import Any

from torch_ext._extension import ops
from torch_ext._ops.common.flops import Shape, flop_formula


@flop_formula(ops.grouped_matmul_forward)
def _forward(x: Shape, weight: Shape, **_: Any) -> int:
    return 2 * math.prod(x) * weight[-1]


@flop_formula(ops.grouped_weight_grad, ops.grouped_matmul_add_)
def _weight_grad(x: Shape, dy: Shape, **_: Any) -> int:
    return 2 * math.prod(x) * dy[-1]
