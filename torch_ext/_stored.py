"""Keeps the names by which stored files refer to this package: tests/stored opens such files.

A pickle names the module of each class and function in it, and an exported program names each op
and its arguments. Whatever is renamed gets an entry here.
"""

import sys
from typing import Any

from torch import Tensor

from torch_ext._extension import ops
from torch_ext._ops import norm, softmax, swiglu
from torch_ext._ops.attention import function as attention
from torch_ext._ops.common.autograd import register_composite
from torch_ext._ops.grouped import function as grouped
from torch_ext._ops.lstm import function as lstm

# A patched transformers model once held these names in its config, in place of the stock ones.
FORMER_ATTENTION_NAMES = {
    "torch_ext_sdpa": "sdpa",
    "torch_ext_compact_sdpa": "sdpa",
    "torch_ext_eager": "eager",
}
FORMER_EXPERTS_NAMES = {"torch_ext": "auto"}

sys.modules.update(
    {
        "torch_ext.functional._attention": attention,
        "torch_ext.functional._grouped_matmul": grouped,
        "torch_ext.functional._lstm": lstm,
        "torch_ext.functional._rms_norm": norm,
        "torch_ext.functional._softmax_dropout": softmax,
        "torch_ext.functional._swiglu": swiglu,
    }
)


def _attention_block_forward(
    inputs: list[Tensor | None],
    keys: Tensor | None,
    op: str,
    heads: int,
    p: float,
    scale: float | None,
    is_causal: bool,
    is_interleaved: bool,
    is_batch_first: bool,
    has_own_residual_type: bool,
) -> Any:
    """In a program that was stored after `run_decompositions()`. Its inputs were one list."""
    names = (
        *("input", "memory", "in_weight", "in_bias", "memory_weight", "memory_bias"),
        *("out_weight", "out_bias", "gamma", "beta", "padding_mask", "time_mask"),
    )
    return ops.multihead_attention_forward.default(
        **dict(zip(names, inputs, strict=True)),
        seeds=keys,
        op=op,
        heads=heads,
        p=p,
        scale=scale,
        is_causal=is_causal,
        is_interleaved=is_interleaved,
        is_batch_first=is_batch_first,
        has_own_residual_type=has_own_residual_type,
        keeps_remainder=False,
    )


register_composite(
    "attention_block_forward(Tensor?[] inputs, Tensor? keys, str op, int heads, float p, "
    "float? scale, bool is_causal, bool is_interleaved, bool is_batch_first, "
    "bool has_own_residual_type) -> Tensor[]",
    _attention_block_forward,
)
