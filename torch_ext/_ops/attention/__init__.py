"""Attention, alone and as a block with its projections."""

from torch_ext._ops.attention import flops  # noqa: F401  # It registers its formulas.
