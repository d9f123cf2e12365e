from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workload import Benchmark, Data, Workload, eager_and_compiled
from torch_ext import functional

EPS = 1e-5


class Shape(NamedTuple):
    rows: int
    cols: int
    p: float = 0.1
    prenorm: bool = False
    fp32_residual: bool = False  # and fp32 weights, as under autocast


def plain(
    input: Tensor, residual: Tensor, *weights: Tensor, p: float, prenorm: bool
) -> Tensor | tuple[Tensor, Tensor]:
    """A layer norm if there is a bias, and otherwise an RMSNorm."""
    total = residual + F.dropout(input, p)
    norm = F.layer_norm if len(weights) == 2 else F.rms_norm
    out = norm(total, total.shape[-1:], *weights, eps=EPS)
    return (out, total) if prenorm else out


def build(shape: Shape, data: Data, is_layer_norm: bool) -> Workload:
    rows, cols, p, prenorm, fp32_residual = shape
    wide = Data(data.device, torch.float32) if fp32_residual else data
    input, residual = data.leaf(rows, cols), wide.leaf(rows, cols)
    leaves = [input, residual, *(wide.leaf(cols) for _ in range(1 + is_layer_norm))]
    ours = functional.dropout_add_layer_norm if is_layer_norm else functional.dropout_add_rms_norm
    forward = input.nbytes + (2 + prenorm) * residual.nbytes
    # For backward, the total is written and read. The two gradients may be one tensor.
    has_two_gradients = p > 0 or input.dtype != residual.dtype
    backward = 4 * residual.nbytes + has_two_gradients * input.nbytes
    return Workload(
        partial(ours, *leaves, p, EPS, prenorm=prenorm),
        eager_and_compiled(partial(plain, p=p, prenorm=prenorm), *leaves),
        leaves,
        bytes=(forward, forward + backward),
    )


TINY = [Shape(4, 64), Shape(3, 40, prenorm=True, fp32_residual=True)]
LAYER_NORM = Benchmark(
    partial(build, is_layer_norm=True),
    cuda=[
        Shape(65536, 768),
        Shape(65536, 768, fp32_residual=True),
        Shape(65536, 768, p=0.0),
        Shape(32768, 1024, prenorm=True),
    ],
    cpu=[
        Shape(2048, 768),
        Shape(2048, 768, p=0.0),
        Shape(850, 768, p=0.0),
        Shape(2048, 768, fp32_residual=True),
    ],
    tiny=TINY,
)
RMS_NORM = Benchmark(
    partial(build, is_layer_norm=False),
    cuda=[
        Shape(16384, 4096, p=0.0, prenorm=True),
        Shape(16384, 4096, p=0.0, prenorm=True, fp32_residual=True),
        Shape(32768, 1024, prenorm=True),
    ],
    cpu=[Shape(1024, 2048, p=0.0, prenorm=True), Shape(2048, 768, prenorm=True)],
    tiny=TINY,
)
