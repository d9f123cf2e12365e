"""The whole attention block, for the modules."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from torch_ext._extension import bindings
from torch_ext._ops.attention.autograd import BlockInputs, attention_block_op
from torch_ext._ops.attention.backends import AttentionCall, Causal
from torch_ext._ops.attention.library import (
    attend_in_pytorch,
    describe_attention,
    goes_to_pytorch,
)
from torch_ext._ops.common.arguments import dropout_seeds
from torch_ext._ops.common.autocast import autocast_type, cast, widen_mask
from torch_ext._ops.common.autograd import needs_grad
from torch_ext._ops.common.backends import gpu_of, may_leave


def attention_block(
    op: str,
    inputs: BlockInputs,
    heads: int,
    p: float,
    training: bool,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    is_interleaved: bool = True,
    is_batch_first: bool = False,
) -> Tensor:
    """`op` is the name that messages open with."""
    dtype = autocast_type(inputs.input)
    has_own_residual_type = dtype is not None and inputs.gamma is not None
    if dtype is not None:
        inputs = BlockInputs._make(
            [
                inputs.input if has_own_residual_type else cast(inputs.input, dtype),
                *(cast(tensor, dtype) for tensor in inputs[1:8]),
                inputs.gamma,
                inputs.beta,
                *(widen_mask(mask, dtype) for mask in inputs[10:]),
            ]
        )
    layout = (is_interleaved, is_batch_first, has_own_residual_type)
    options = (op, heads, p, scale, bool(is_causal), *layout)
    x, rate = inputs.input, p if training else 0.0
    gpu = gpu_of(op, x.device)
    if gpu is not None and may_leave(*inputs) and _has_ranks(inputs) and heads > 0:
        time = int(is_batch_first)
        size, keys = (
            x.shape[2] // heads,
            (x if inputs.memory is None else inputs.memory).shape[time],
        )
        call = describe_attention(
            gpu,
            inputs.in_weight.dtype,
            sizes=(x.shape[1 - time], heads, x.shape[time], size, keys, size),
            mask=inputs.time_mask,
            padding=inputs.padding_mask,
            causal=Causal.UPPER_LEFT if is_causal else Causal.NONE,
            scale=scale,
            p=rate,
            differentiates=needs_grad(*inputs),
            is_autocast=dtype is not None,
            is_block=True,
        )
        if goes_to_pytorch(op, x.device, call):
            if torch.compiler.is_compiling():  # The op checks, and the compiler then drops it.
                attention_block_op(*inputs, None, *options)
            else:
                bindings.check_attention_block(op, inputs, heads, p, *layout)
            return _in_pytorch(call, inputs, heads, rate, scale, is_interleaved, is_batch_first)
    out: Tensor = attention_block_op(*inputs, dropout_seeds(x, p, training, uses=2), *options)
    return out


def _has_ranks(inputs: BlockInputs) -> bool:
    """Whether the sizes can be read. The op refuses any other call."""
    memory, padding, mask = inputs.memory, inputs.padding_mask, inputs.time_mask
    return (
        inputs.input.dim() == 3
        and inputs.in_weight is not None
        and (memory is None or memory.dim() == 3)
        and (padding is None or padding.dim() == 2)
        and (mask is None or mask.dim() >= 2)
    )


def _in_pytorch(
    call: AttentionCall,
    inputs: BlockInputs,
    heads: int,
    p: float,
    scale: float | None,
    is_interleaved: bool,
    is_batch_first: bool,
) -> Tensor:
    """The block from PyTorch's ops, around its attention."""

    def split(packed: Tensor, parts: int) -> list[Tensor]:
        if is_interleaved:
            each = packed.unflatten(2, (heads, parts, -1)).unbind(3)
        else:
            each = packed.unflatten(2, (parts, heads, -1)).unbind(2)
        return [
            part.transpose(1, 2) if is_batch_first else part.permute(1, 2, 0, 3) for part in each
        ]

    x = residual = inputs.input
    if inputs.gamma is not None and inputs.beta is not None:
        wide = torch.promote_types(
            x.dtype, torch.promote_types(inputs.gamma.dtype, inputs.beta.dtype)
        )
        weights = (inputs.gamma.to(wide), inputs.beta.to(wide))
        x = torch.nn.functional.layer_norm(x.to(wide), x.shape[2:], *weights).to(call.dtype)
    projected = linear(x, inputs.in_weight, inputs.in_bias)
    if inputs.memory is None or inputs.memory_weight is None:
        q, k, v = split(projected, 3)
    else:
        (q,) = split(projected, 1)
        k, v = split(linear(inputs.memory, inputs.memory_weight, inputs.memory_bias), 2)

    mask = inputs.time_mask
    if mask is not None:
        mask = mask.unflatten(0, (-1, heads)) if mask.dim() == 3 else mask[None, None]
    context = attend_in_pytorch(
        call, q, k, v, mask, inputs.padding_mask, p=p, scale=scale, mask_hides=True
    )
    context = context.transpose(1, 2) if is_batch_first else context.permute(2, 0, 1, 3)
    out = linear(context.flatten(2), inputs.out_weight, inputs.out_bias)
    if inputs.gamma is None:
        return out
    return residual + torch.nn.functional.dropout(out.to(residual.dtype), p)
