"""Grouped matmul."""

from torch_ext._ops.grouped import flops  # noqa: F401  # It registers its formulas.
