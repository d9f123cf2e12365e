import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torch_ext
from benchmarks.workload import Benchmark, Data, Workload


class Shape(NamedTuple):
    steps: int
    batch: int
    input: int
    hidden: int
    directions: int = 1
    fill: float = 0.7  # at 1 there are no lengths
    layers: int = 1
    p: float = 0.0
    is_packed: bool = False  # ours too is given a PackedSequence


def packed(lstm: nn.LSTM, x: Tensor, host_lengths: Tensor, kind: type[nn.LSTM] = nn.LSTM) -> Tensor:
    """The forward pass of `kind`, whichever class the module has."""
    output, _ = kind.forward(lstm, pack_padded_sequence(x, host_lengths, enforce_sorted=False))
    return pad_packed_sequence(output, total_length=len(x))[0]


def padded(directions: list[nn.LSTM], x: Tensor, lengths: Tensor) -> Tensor:
    """Spends work on the padding, to reach the library's kernels for dense batches."""
    step = torch.arange(len(x), device=x.device)[:, None]
    outputs = [directions[0](x)[0]]
    if len(directions) == 2:
        mirror = ((lengths - 1 - step) % len(x))[..., None]
        reverse, _ = directions[1](x.gather(0, mirror.expand_as(x)))
        outputs.append(reverse.gather(0, mirror.expand_as(reverse)))
    output = torch.cat(outputs, -1) if len(outputs) == 2 else outputs[0]
    return output * (step < lengths)[..., None]


def build(shape: Shape, data: Data) -> Workload:
    sizes = (shape.input, shape.hidden)
    lstm = data.module(
        torch_ext.nn.LSTM,
        *sizes,
        shape.layers,
        dropout=shape.p,
        bidirectional=shape.directions == 2,
    )
    x = data.leaf(shape.steps, shape.batch, shape.input)
    leaves = [x, *lstm.parameters()]
    lengths = data.lengths(shape.batch, shape.steps, shape.fill)
    host_lengths = lengths.cpu()
    matrices = sum(weight.numel() for weight in lstm.parameters() if weight.dim() == 2)
    flops = 2 * matrices * int(host_lengths.sum())
    if shape.fill == 1:
        peers = {"eager": lambda: nn.LSTM.forward(lstm, x)[0]}
        return Workload(lambda: lstm(x)[0], peers, leaves, flops=(flops, 3 * flops))

    peers = {"eager": lambda: packed(lstm, x, host_lengths)}
    if shape.is_packed:
        ours = functools.partial(packed, lstm, x, host_lengths, torch_ext.nn.LSTM)
        return Workload(ours, peers, leaves, flops=(flops, 3 * flops))

    directions = [data.module(nn.LSTM, *sizes) for _ in range(shape.directions)]
    for single, weights in zip(directions, lstm.all_weights, strict=True):
        single.load_state_dict(dict(zip(single.state_dict(), weights, strict=True)))
        leaves += single.parameters()
    peers["padded"] = lambda: padded(directions, x, lengths)
    return Workload(lambda: lstm(x, lengths=lengths)[0], peers, leaves, flops=(flops, 3 * flops))


BENCHMARK = Benchmark(
    build,
    cuda=[
        Shape(128, 32, 256, 256, directions=2),
        Shape(160, 64, 512, 256, directions=2),
        Shape(50, 128, 1024, 1024, directions=2),
        Shape(400, 32, 1024, 1024),
        Shape(125, 32, 512, 512),
        Shape(1024, 16, 768, 768, fill=1),
    ],
    cuda_float32=[
        Shape(35, 32, 650, 650, fill=1, layers=2, p=0.5),
        Shape(128, 32, 256, 256, directions=2, is_packed=True),
        Shape(128, 32, 256, 256, directions=2),
    ],
    cpu=[
        Shape(32, 16, 128, 128, directions=2),
        Shape(64, 32, 256, 256, directions=2),
        Shape(64, 16, 256, 256),
        Shape(64, 16, 256, 256, fill=1),
    ],
    tiny=[
        Shape(4, 3, 8, 16, directions=2),
        Shape(4, 3, 8, 16),
        Shape(4, 3, 8, 16, fill=1),
        Shape(4, 3, 8, 16, layers=2, p=0.5, is_packed=True),
    ],
    gpu_dtypes=(torch.bfloat16, torch.float16),  # cuDNN's persistent kernel needs fp16
)
