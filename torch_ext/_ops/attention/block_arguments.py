"""The arguments of an attention block."""

from typing import NamedTuple

from torch import Tensor


class BlockInputs(NamedTuple):
    """The tensors of an attention block: csrc/ops/attention/block.h says what each is."""

    input: Tensor
    in_weight: Tensor
    out_weight: Tensor
    in_bias: Tensor | None = None
    out_bias: Tensor | None = None
    memory: Tensor | None = None
    memory_weight: Tensor | None = None
    memory_bias: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    padding_mask: Tensor | None = None
    time_mask: Tensor | None = None


class BlockOptions(NamedTuple):
    op: str  # The name that messages open with.
    heads: int
    p: float
    scale: float | None = None
    is_causal: bool = False
    is_interleaved: bool = True  # Packed rows are [heads, 3, head size], not [3, heads, head size].
    is_batch_first: bool = False
    has_own_residual_type: bool = False  # Under autocast, the input and output keep their type.
