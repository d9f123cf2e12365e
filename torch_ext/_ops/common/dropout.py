"""The kernels' dropout in ordinary PyTorch: one seed gives the same mask here and there.

It follows csrc/params/dropout.h. Each 32-bit word lies in an int64, whose products wrap around.
"""

import math

import torch
from torch import Tensor

from torch_ext._ops.common.formula import is_exporting_to_onnx

_ROUNDS = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_COLS_PER_DRAW = 16
_RATE_BITS = 24
_WORD = 2**32 - 1


def dropout_formula(
    x: Tensor, seeds: Tensor | None, p: float, *, use: int = 0, rows: Tensor | None = None
) -> Tensor:
    """Dropout of `x` with `seeds[use]`, or `x` itself if there are no seeds.

    `rows` gives each row the number by which the kernel knows it. They are consecutive by default.
    """
    if seeds is None:
        return x
    if is_exporting_to_onnx():  # which has a dropout of its own, and none of our seeds
        return torch.nn.functional.dropout(x, p)
    if rows is None:
        rows = torch.arange(math.prod(x.shape[:-1]), device=x.device).view(x.shape[:-1])
    is_kept = _keep_mask(seeds[use], rows[..., None], x.shape[-1], p)
    return torch.where(is_kept, x * (1 / (1 - p) if p < 1 else 0), 0)


def _keep_mask(seed: Tensor, rows: Tensor, cols: int, p: float) -> Tensor:
    draws = torch.arange((cols + _COLS_PER_DRAW - 1) // _COLS_PER_DRAW, device=rows.device)
    key, row = _halves(seed), _halves(rows)
    words = torch.stack(_philox(key, (*_halves(draws), *row)), dim=-1)
    phase = ((key[0] ^ key[1]) + draws * 0xC13FA9A9 + row[0] * 0x91E10DA5) & _WORD
    thresholds = (math.floor(p * 2**_RATE_BITS + 0.5) + (phase >> 16)) >> 16
    is_kept = [(words >> shift) & 0xFF >= thresholds[..., None] for shift in (0, 8, 16, 24)]
    return torch.stack(is_kept, dim=-1).flatten(-3)[..., :cols]


def _philox(key: tuple[Tensor, Tensor], counter: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    a, b, c, d = counter
    for _ in range(_ROUNDS):
        low0, high0 = _halves(a * _MULTIPLIERS[0])
        low1, high1 = _halves(c * _MULTIPLIERS[1])
        a, b, c, d = high1 ^ b ^ key[0], low1, high0 ^ d ^ key[1], low0
        key = ((key[0] + _KEY_STEPS[0]) & _WORD, (key[1] + _KEY_STEPS[1]) & _WORD)
    return a, b, c, d


def _halves(value: Tensor) -> tuple[Tensor, Tensor]:
    """The low word, and the high one."""
    return value & _WORD, (value >> 32) & _WORD
