"""The FLOPs of attention. Backward finds the scores again, and two gradients for each product."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_ext._extension import ops
from torch_ext._ops.common.compiler import PLAIN_TYPES
from torch_ext._ops.common.flops import Shape, flop_formula


@flop_formula(ops.attention_forward)
def _forward(query: Shape, key: Shape, value: Shape, **_: Any) -> int:
    return 2 * math.prod(query[:3]) * key[2] * (key[3] + value[3])


@flop_formula(ops.attention_backward)
def _backward(query: Shape, key: Shape, value: Shape, **_: Any) -> int:
    return 2 * math.prod(query[:3]) * key[2] * (3 * key[3] + 2 * value[3])


@flop_formula(ops.varlen_forward, takes_tensors=True)
def _packed_forward(query: Tensor, value: Tensor, **others: Any) -> int:
    return 2 * query.shape[1] * _packed_scores(**others) * (query.shape[2] + value.shape[2])


@flop_formula(ops.varlen_backward, takes_tensors=True)
def _packed_backward(query: Tensor, value: Tensor, **others: Any) -> int:
    return 2 * query.shape[1] * _packed_scores(**others) * (3 * query.shape[2] + 2 * value.shape[2])


def _packed_scores(cu_seq_q: Tensor, cu_seq_k: Tensor, max_q: int, max_k: int, **_: Any) -> int:
    """Of one head. As in PyTorch, the offsets are read, and if they have no values the maxima."""
    if any(type(offsets) not in PLAIN_TYPES or offsets.is_meta for offsets in (cu_seq_q, cu_seq_k)):
        return (cu_seq_q.shape[0] - 1) * max_q * max_k
    queries, keys = (offsets.long().diff().tolist() for offsets in (cu_seq_q, cu_seq_k))
    return sum(map(operator.mul, queries, keys))


@flop_formula(ops.multihead_attention_forward)
def _block_forward(**arguments: Any) -> int:
    return sum(_projections(**arguments).values()) + 2 * _scores(**arguments)


@flop_formula(ops.multihead_attention_backward)
def _block_backward(wanted: Sequence[str], **arguments: Any) -> int:
    projections = _projections(**arguments)
    weight_grads = sum(flops for name, flops in projections.items() if name in wanted)
    input_grads = projections["out_weight"]
    input_grads += projections["in_weight"] if {"input", "gamma", "beta"} & set(wanted) else 0
    input_grads += projections["memory_weight"] if "memory" in wanted else 0
    return weight_grads + input_grads + 5 * _scores(**arguments)


def _projections(input: Shape, memory: Shape | None, **weights: Any) -> dict[str, int]:
    """The FLOPs of each projection of the block, by the name of its weight."""
    sources = {"in_weight": input, "memory_weight": memory, "out_weight": input}
    return {
        name: 2 * math.prod(source) * weights[name][0]
        for name, source in sources.items()
        if source is not None
    }


def _scores(input: Shape, memory: Shape | None, is_batch_first: bool, **_: Any) -> int:
    """The FLOPs of Q K^T, which are those of P V too."""
    return 2 * math.prod(input) * (memory or input)[1 if is_batch_first else 0]
