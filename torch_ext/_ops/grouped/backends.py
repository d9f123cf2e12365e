"""Which grouped products go to `torch.nn.functional.grouped_mm`.

Only those of the rows with their groups' matrices can: forward, and the input's gradient. It has no
fp32 result for a weight's gradient.
"""

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import torch

from torch_ext._extension import bindings
from torch_ext._ops.common.backends import Backend, Gpu, Row, Table


class Option(Enum):
    TRAILING_ROWS = "rows past the last group"
    BIAS = "a bias"


class GroupedCall(NamedTuple):
    gpu: Gpu
    dtype: torch.dtype
    groups: int
    in_features: int
    out_features: int
    rows: int | None  # None under torch.compile.
    has_bias: bool
    allows_trailing: bool

    def options(self) -> Iterator[Option]:
        asked = {Option.TRAILING_ROWS: self.allows_trailing, Option.BIAS: self.has_bias}
        return (option for option, is_asked in asked.items() if is_asked)


GROUPED_MM: Backend[GroupedCall] = Backend(
    "grouped_mm",
    options=frozenset({Option.TRAILING_ROWS}),
    needs={
        "bfloat16 on 9.0 or 10.x, or it reads the ends on the host": lambda call: (
            call.dtype == torch.bfloat16 and call.gpu.capability // 10 in (9, 10)
        ),
        "1 to 1023 groups": lambda call: 0 < call.groups < 1024,
        "features that are multiples of 8": lambda call: all(
            size > 0 and size % 8 == 0 for size in (call.in_features, call.out_features)
        ),
        "our kernel that checks the ends, which this build lacks for this GPU": lambda call: (
            bindings.has_tensor_core_kernels(call.gpu.target, call.dtype)
        ),
    },
)

TABLE: Table[GroupedCall] = Table(
    Row(
        GROUPED_MM,
        "ours do not use this GPU's newer matrix instructions",
        lambda call: call.gpu.capability // 10 == 10,
    ),
)
