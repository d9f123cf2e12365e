"""The LSTM."""

from torch_ext._ops.lstm import flops  # noqa: F401  # It registers its formulas.
