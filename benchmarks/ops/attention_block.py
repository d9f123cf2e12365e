"""Layer norm, projections, padded attention with dropout, and dropout with the residual."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ext
from benchmarks.ops.attention import GPU_BACKENDS, on_backend
from benchmarks.workload import Benchmark, Data, Workload, compiled, eager_and_compiled

HEAD_SIZE = 64


class Shape(NamedTuple):
    batch: int
    length: int
    width: int
    fill: float
    memory: int = 0  # the length of what is attended to; 0 for self-attention
    p: float = 0.1


def make_block(kind: type[nn.Module], width: int, p: float, data: Data) -> Any:
    return data.module(kind, width, width // HEAD_SIZE, p, bias=True, include_norm_add=True)


def _norm(block: Any, x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], block.lyr_nrm_gamma_weights, block.lyr_nrm_beta_weights)


def by_hand(block: Any, x: Tensor, memory: Tensor | None, padding: Tensor) -> Tensor:
    """What `block` computes, from its weights and PyTorch's attention function."""

    def project(source: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        packed = F.linear(source, weight, bias).unflatten(-1, (block.num_heads, -1, HEAD_SIZE))
        return [part.permute(1, 2, 0, 3) for part in packed.unbind(3)]

    if memory is None:
        qkv = project(_norm(block, x), block.in_proj_weight, block.in_proj_bias)
    else:
        qkv = project(_norm(block, x), block.in_proj_weight_q, block.in_proj_bias_q)
        qkv += project(memory, block.in_proj_weight_kv, block.in_proj_bias_kv)
    context = F.scaled_dot_product_attention(*qkv, ~padding[:, None, None], block.dropout)
    y = F.linear(context.permute(2, 0, 1, 3).flatten(2), block.out_proj_weight, block.out_proj_bias)
    return x + F.dropout(y, block.dropout)


@torch.no_grad()
def as_torch_module(block: Any, data: Data) -> nn.MultiheadAttention:
    """With the block's projections, whose rows are interleaved by head, in PyTorch's order."""
    torch_module = data.module(
        nn.MultiheadAttention, block.embed_dim, block.num_heads, block.dropout
    )
    for name in ("in_proj_weight", "in_proj_bias"):
        parts = [
            packed.unflatten(0, (block.num_heads, -1, HEAD_SIZE)).transpose(0, 1).flatten(0, 2)
            for packed_name, packed in block.named_parameters()
            if packed_name.startswith(name)
        ]
        getattr(torch_module, name).copy_(torch.cat(parts))
    torch_module.out_proj.weight, torch_module.out_proj.bias = (
        block.out_proj_weight,
        block.out_proj_bias,
    )
    return torch_module


def build(shape: Shape, data: Data) -> Workload:
    batch, length, width, fill, memory_length, p = shape
    x = data.leaf(length, batch, width)
    memory = data.leaf(memory_length, batch, width) if memory_length else None
    padding = data.padding(batch, memory_length or length, fill)
    kind = torch_ext.nn.SelfMultiheadAttn if memory is None else torch_ext.nn.EncdecMultiheadAttn
    block = make_block(kind, width, p, data)
    torch_module = as_torch_module(block, data)

    def with_torch_module() -> Tensor:
        query = _norm(block, x)
        source = query if memory is None else memory
        return x + F.dropout(torch_module(query, source, source, padding, need_weights=False)[0], p)

    arguments = (block, x, memory, padding)
    peers = eager_and_compiled(by_hand, *arguments) | {"nn.MultiheadAttention": with_torch_module}
    if data.on_gpu:
        del peers["compiled"]  # which is one of the following
        for name, backend in GPU_BACKENDS.items():
            for suffix, run in (("", on_backend), (", compiled", compiled(on_backend))):
                peers[name + suffix] = functools.partial(run, backend, by_hand, *arguments)

    flops = (
        4 * width * (width * (batch * length + padding.numel()) + length * int((~padding).sum()))
    )
    inputs = [x] if memory is None else [x, memory]
    return Workload(
        lambda: block(x, memory, memory, padding)[0],
        peers,
        [*inputs, *block.parameters(), torch_module.in_proj_weight, torch_module.in_proj_bias],
        flops=(flops, 3 * flops),
    )


BENCHMARK = Benchmark(
    build,
    cuda=[
        Shape(32, 512, 1024, fill=0.7),  # BERT-large
        Shape(32, 512, 1024, fill=1),
        Shape(128, 128, 1024, fill=0.7),
        Shape(128, 128, 1024, fill=1, p=0.125),
        Shape(128, 48, 1024, fill=0.7, memory=64),  # Transformer-big
    ],
    cpu=[
        Shape(8, 128, 256, fill=0.7),
        Shape(2, 512, 256, fill=1),
        Shape(16, 48, 256, fill=0.7, memory=64),
    ],
    tiny=[Shape(2, 8, 128, fill=0.7), Shape(2, 8, 128, fill=0.7, memory=12)],
    memory=[Shape(1, 512, 128, fill=1), Shape(1, 5120, 128, fill=1)],
)
