"""Whole training steps: forward, loss, backward and AdamW."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ext
from benchmarks.ops import attention_block, grouped_matmul, lstm
from benchmarks.workload import Benchmark, Call, Data, Workload, eager_and_compiled

EXPERTS_PER_TOKEN = 2
WORDS, TAGS = 5000, 32


def training(
    modules: Iterable[nn.Module], ours: Call, peers: dict[str, Call], checks_biases: bool = True
) -> Workload:
    """Makes steps of calls that give a loss. At a rate of 0, all of them see the same weights.

    A key's own bias cannot be checked, as its gradient cancels to zero.
    """
    parameters = [each for each in nn.ModuleList(modules).parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(parameters, lr=0.0, fused=True, capturable=parameters[0].is_cuda)

    def step(loss_of: Call) -> list[Tensor]:
        loss = loss_of()
        loss.backward()
        optimiser.step()
        gradients = [each.grad for each in parameters if checks_biases or each.dim() > 1]
        optimiser.zero_grad()
        return [loss.detach(), *gradients]

    return Workload(
        functools.partial(step, ours),
        {name: functools.partial(step, call) for name, call in peers.items()},
    )


class Encoder(NamedTuple):
    batch: int
    length: int
    width: int
    layers: int
    p: float = 0.1


def build_encoder(shape: Encoder, data: Data) -> Workload:
    batch, length, width, layers, p = shape
    x, target = data.randn(length, batch, width), data.randn(length, batch, width)
    padding = data.padding(batch, length, fill=0.7)
    kind = torch_ext.nn.SelfMultiheadAttn
    blocks = [attention_block.make_block(kind, width, p, data) for _ in range(layers)]
    feed_forwards = [
        nn.Sequential(
            data.module(nn.LayerNorm, width),
            data.module(nn.Linear, width, 4 * width),
            nn.GELU(),
            data.module(nn.Linear, 4 * width, width),
            nn.Dropout(p),
        )
        for _ in range(layers)
    ]

    def loss(attend: Callable[..., Tensor]) -> Tensor:
        y = x
        for block, feed_forward in zip(blocks, feed_forwards, strict=True):
            y = attend(block, y, None, padding)
            y = y + feed_forward(y)
        return F.mse_loss(y, target)

    return training(
        blocks + feed_forwards,
        lambda: loss(lambda block, y, memory, padding: block(y, memory, memory, padding)[0]),
        eager_and_compiled(loss, attention_block.by_hand),
    )


class Experts(NamedTuple):
    tokens: int
    experts: int
    width: int
    hidden: int


def build_experts(shape: Experts, data: Data) -> Workload:
    tokens, experts, width, hidden = shape
    x, target = data.randn(tokens, width), data.randn(tokens, width)
    norm = data.module(nn.RMSNorm, width, eps=1e-6)
    up = data.module(torch_ext.nn.GroupedLinear, experts, width, 2 * hidden)
    down = data.module(torch_ext.nn.GroupedLinear, experts, hidden, width)
    # The routing is fixed, since a rounding error in a router would send a token elsewhere.
    routes = grouped_matmul.Shape(tokens * EXPERTS_PER_TOKEN // experts, experts, width, hidden)
    counts, ends = grouped_matmul.route(routes, data)
    rows = torch.randperm(sum(counts), device=data.device) // EXPERTS_PER_TOKEN

    def loss(outputs: Tensor) -> Tensor:
        return F.mse_loss(x.index_add(0, rows, outputs), target)

    def ours() -> Tensor:
        normed = torch_ext.functional.rms_norm(x, width, norm.weight, norm.eps)
        packed = up(normed.index_select(0, rows), ends)
        return loss(down(torch_ext.functional.swiglu_packed(packed), ends))

    def plain(product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        gate, value = product(norm(x).index_select(0, rows), up.weight.mT).chunk(2, dim=-1)
        return loss(product(value * F.silu(gate), down.weight.mT))

    with_grouped_mm = eager_and_compiled(plain, lambda a, b: F.grouped_mm(a, b, offs=ends))
    peers = {
        "eager": lambda: plain(lambda a, b: grouped_matmul.loop(a, b, counts)),
        "grouped_mm": with_grouped_mm["eager"],
        "grouped_mm, compiled": with_grouped_mm["compiled"],
    }
    return training([norm, up, down], ours, peers)


class Tagger(NamedTuple):
    batch: int
    length: int
    hidden: int


def build_tagger(shape: Tagger, data: Data) -> Workload:
    batch, length, hidden = shape
    words = torch.randint(WORDS, (length, batch), device=data.device)
    tags = torch.randint(TAGS, (length * batch,), device=data.device)
    lengths = data.lengths(batch, length, fill=0.7)
    host_lengths = lengths.cpu()
    tags[(torch.arange(length)[:, None] >= host_lengths).flatten()] = -100  # ignored by the loss
    embedding = data.module(nn.Embedding, WORDS, hidden)
    recurrent = data.module(torch_ext.nn.LSTM, hidden, hidden, num_layers=2, bidirectional=True)
    head = data.module(nn.Linear, 2 * hidden, TAGS)

    def loss(recur: Callable[[Tensor], Any]) -> Tensor:
        return F.cross_entropy(head(recur(embedding(words))).flatten(0, 1).float(), tags)

    return training(
        [embedding, recurrent, head],
        lambda: loss(lambda x: recurrent(x, lengths=lengths)[0]),
        {"eager": lambda: loss(lambda x: lstm.packed(recurrent, x, host_lengths))},
    )


ENCODER = Benchmark(
    build_encoder,
    cuda=[Encoder(32, 512, 1024, layers=4)],
    cpu=[Encoder(8, 128, 256, layers=2)],
    tiny=[Encoder(2, 8, 64, layers=2)],
    is_whole_step=True,
)
EXPERTS = Benchmark(
    build_experts,
    cuda=[Experts(32768, 128, 2048, 768)],
    cpu=[Experts(1024, 16, 512, 256)],
    tiny=[Experts(16, 4, 32, 16)],
    is_whole_step=True,
)
TAGGER = Benchmark(
    build_tagger,
    cuda=[Tagger(32, 128, 256)],
    cpu=[Tagger(16, 48, 128)],
    tiny=[Tagger(3, 5, 16)],
    is_whole_step=True,
)
