"""Attention on packed sequences."""

import functools
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workload import Benchmark, Call, Data, Workload
from torch_ext.functional import varlen_attn

# Beyond this many tokens, a mask of all their pairs is no alternative.
MOST_MASKED_TOKENS = 8192


class Shape(NamedTuple):
    sequences: int
    heads: int
    longest: int
    fill: float  # the mean length over the longest
    causal: bool = False
    head_size: int = 64
    p: float = 0.1


def through_a_dense_mask(shape: Shape, qkv: list[Tensor], lengths: Tensor) -> Call:
    """As transformers runs packed documents. Layers share the mask, so it is made beforehand."""
    document = torch.repeat_interleave(lengths)
    mask = document[:, None] == document
    mask = mask.tril() if shape.causal else mask

    def attend() -> Tensor:
        batch = (tensor.transpose(0, 1)[None] for tensor in qkv)
        return F.scaled_dot_product_attention(*batch, mask, shape.p)[0].transpose(0, 1)

    return attend


def padded(shape: Shape, qkv: list[Tensor], lengths: Tensor) -> Call:
    """Padding and unpadding are in the time, but not the search for their indices."""
    is_token = torch.arange(shape.longest, device=lengths.device) < lengths[:, None]
    places = is_token.flatten().nonzero()[:, 0]
    mask = None if shape.causal else is_token[:, None, None]

    def pad(tensor: Tensor) -> Tensor:
        rows = tensor.new_zeros(is_token.numel(), *tensor.shape[1:]).index_copy_(0, places, tensor)
        return rows.unflatten(0, is_token.shape).transpose(1, 2)

    def attend() -> Tensor:
        out = F.scaled_dot_product_attention(*map(pad, qkv), mask, shape.p, shape.causal)
        return out.transpose(1, 2).flatten(0, 1).index_select(0, places)

    return attend


def one_by_one(shape: Shape, qkv: list[Tensor], lengths: list[int]) -> Tensor:
    sequences = zip(
        *(tensor.transpose(0, 1)[None].split(lengths, 2) for tensor in qkv), strict=True
    )
    outputs = [F.scaled_dot_product_attention(*s, None, shape.p, shape.causal) for s in sequences]
    return torch.cat([out[0].transpose(0, 1) for out in outputs])


def pytorchs(*arguments: object, window_size: tuple[int, int]) -> Tensor:
    from torch.nn.attention import varlen

    return varlen.varlen_attn(*arguments, window_size=window_size)  # type: ignore[arg-type, return-value]


def build(shape: Shape, data: Data) -> Workload:
    lengths = data.lengths(shape.sequences, shape.longest, shape.fill)
    on_host: list[int] = lengths.tolist()
    qkv = [data.leaf(sum(on_host), shape.heads, shape.head_size) for _ in range(3)]
    offsets = torch.tensor([0, *accumulate(on_host)], dtype=torch.int32, device=data.device)
    arguments = (*qkv, offsets, offsets, shape.longest, shape.longest)
    window = (-1, 0 if shape.causal else -1)

    peers = {
        "eager": padded(shape, qkv, lengths),
        "loop": functools.partial(one_by_one, shape, qkv, on_host),
    }
    # With dropout, the CPU would hold all those scores, and take seconds.
    if sum(on_host) <= MOST_MASKED_TOKENS and (data.on_gpu or shape.p == 0):
        peers["dense mask"] = through_a_dense_mask(shape, qkv, lengths)
    if data.on_gpu and shape.p == 0:
        peers["varlen_attn"] = functools.partial(pytorchs, *arguments, window_size=window)

    scores = sum(n * (n + 1) / 2 if shape.causal else n * n for n in on_host)
    flops = 4 * shape.heads * shape.head_size * scores
    return Workload(
        functools.partial(varlen_attn, *arguments, window_size=window, dropout_p=shape.p),
        peers,
        qkv,
        flops=(flops, 3.5 * flops),  # as FlashAttention counts: backward has five products
    )


BENCHMARK = Benchmark(
    build,
    cuda=[
        Shape(32, 16, 512, 0.5),  # BERT-large
        Shape(32, 16, 512, 0.5, p=0.0),
        Shape(256, 12, 128, 0.5, head_size=32),  # MiniLM
        Shape(8, 32, 2048, 0.5, causal=True, head_size=128, p=0.0),  # documents for Llama 3
    ],
    cuda_float32=[Shape(32, 16, 512, 0.5)],
    cpu=[
        Shape(16, 12, 255, 0.5, p=0.0),  # 16 documents of 1 to 255 tokens, 2,048 in all
        Shape(16, 12, 128, 1.0, p=0.0),  # the same tokens in equal documents
        Shape(16, 12, 255, 0.5, causal=True, p=0.0),
        Shape(16, 12, 128, 1.0),  # BERT-base with no padding to save
        Shape(256, 12, 32, 0.5, head_size=32),  # MiniLM
    ],
    tiny=[Shape(3, 2, 16, 0.6), Shape(3, 2, 16, 0.6, causal=True)],
)
