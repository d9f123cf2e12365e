"""A packed batch as a padded one, for PyTorch's ops. The host reads no offsets."""

import torch
from torch import Tensor

from torch_ext._ops.attention.window import Window, outside_window


class Spreader:
    """Moves the rows of queries, or of keys, between the two layouts. `offsets` is int64."""

    def __init__(self, offsets: Tensor, rows: int, max_length: int) -> None:
        self.rows = rows
        self.starts, ends = offsets[:-1, None], offsets[1:, None]
        self.lengths = ends - self.starts
        length = torch.sym_max(1, torch.sym_min(max_length, rows))
        self.positions = torch.arange(length, device=offsets.device)
        self.is_padding = self.positions >= self.lengths
        # All padding comes from, and goes to, one more row after the last.
        self._sources = torch.where(self.is_padding, rows, self.starts + self.positions).flatten()

    def spread(self, packed: Tensor) -> Tensor:
        """From `[rows, heads, size]` to `[sequences, heads, length, size]`, padded with zeros."""
        rows = torch.nn.functional.pad(packed, (0, 0, 0, 0, 0, 1)).index_select(0, self._sources)
        return rows.view(*self.is_padding.shape, *packed.shape[1:]).transpose(1, 2)

    def pack(self, padded: Tensor) -> Tensor:
        """The inverse of `spread`, with zeros past the last offset."""
        rows = padded.transpose(1, 2).flatten(0, 1)
        zeros = rows.new_zeros(self.rows + 1, *rows.shape[1:])
        return zeros.index_put((self._sources,), rows)[:-1]


def hidden_keys(queries: Spreader, keys: Spreader, window: Window) -> Tensor:
    """`[sequences, 1, queries, keys]`, or with 1 for the queries if there is no window."""
    diagonals = queries.positions + (keys.lengths - queries.lengths)
    is_outside, is_padding = outside_window(diagonals, keys.positions, window), keys.is_padding
    hidden = is_padding[:, None] if is_outside is None else is_outside | is_padding[:, None]
    return hidden[:, None]
