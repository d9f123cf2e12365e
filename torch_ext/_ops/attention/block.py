"""The modules' attention block: projections, attention, and optionally a norm and a residual."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torch_ext._extension import bindings
from torch_ext._ops.attention.autograd import BlockInputs, BlockOptions, attention_block_op
from torch_ext._ops.attention.backends import AttentionCall, Causal
from torch_ext._ops.attention.formula import block_around
from torch_ext._ops.attention.library import (
    attend_in_pytorch,
    attend_through_wrapper,
    describe_attention,
    goes_to_pytorch,
    pytorch_attention_is_wrapped,
)
from torch_ext._ops.common.arguments import dropout_seeds
from torch_ext._ops.common.autocast import autocast_type, cast, widen_mask
from torch_ext._ops.common.autograd import needs_grad
from torch_ext._ops.common.backends import Gpu, gpu_of, may_use_pytorch
from torch_ext._ops.common.formula import check_on_meta


def attention_block(inputs: BlockInputs, options: BlockOptions, training: bool) -> Tensor:
    """As one op of ours, unless the default sends the attention in it to PyTorch."""
    autocast = autocast_type(inputs.input)
    if autocast is not None:
        options = options._replace(has_own_residual_type=inputs.gamma is not None)
        inputs = _cast(inputs, autocast)
    x = inputs.input
    if pytorch_attention_is_wrapped():
        check_on_meta(
            lambda *tensors: attention_block_op(BlockInputs(*tensors), options, None), inputs
        )
        attend = partial(attend_through_wrapper, causal=_causal(options))
        return _around_pytorch(attend, inputs, options if training else options._replace(p=0.0))
    gpu = gpu_of(options.op, x.device)
    if gpu is not None and may_use_pytorch(*inputs):
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling:
            _check(inputs, options)
        in_effect = options if training else options._replace(p=0.0)
        call = _describe(gpu, inputs, in_effect, is_autocast=autocast is not None)
        if goes_to_pytorch(options.op, x.device, call):
            if is_compiling:  # The op checks, and the compiler then drops it.
                attention_block_op(inputs, options, None)
            return _around_pytorch(partial(attend_in_pytorch, call), inputs, in_effect)
    return attention_block_op(inputs, options, dropout_seeds(x, options.p, training, uses=2))


def _causal(options: BlockOptions) -> Causal:
    return Causal.UPPER_LEFT if options.is_causal else Causal.NONE


def _cast(inputs: BlockInputs, dtype: torch.dtype) -> BlockInputs:
    """As under autocast. The norm's weights keep their type, and with them the residual."""
    return inputs._replace(
        input=inputs.input if inputs.gamma is not None else cast(inputs.input, dtype),
        in_weight=cast(inputs.in_weight, dtype),
        in_bias=cast(inputs.in_bias, dtype),
        memory=cast(inputs.memory, dtype),
        memory_weight=cast(inputs.memory_weight, dtype),
        memory_bias=cast(inputs.memory_bias, dtype),
        out_weight=cast(inputs.out_weight, dtype),
        out_bias=cast(inputs.out_bias, dtype),
        padding_mask=widen_mask(inputs.padding_mask, dtype),
        time_mask=widen_mask(inputs.time_mask, dtype),
    )


def _check(inputs: BlockInputs, options: BlockOptions) -> None:
    """Runs the op's own checks, and nothing else of it."""
    bindings.check_attention_block(
        options.op,
        inputs._asdict(),
        heads=options.heads,
        p=options.p,
        is_interleaved=options.is_interleaved,
        is_batch_first=options.is_batch_first,
        has_own_residual_type=options.has_own_residual_type,
    )


def _describe(
    gpu: Gpu, inputs: BlockInputs, options: BlockOptions, is_autocast: bool
) -> AttentionCall:
    x, time = inputs.input, int(options.is_batch_first)
    head_size = x.shape[2] // options.heads
    keys = (x if inputs.memory is None else inputs.memory).shape[time]
    return describe_attention(
        gpu,
        inputs.in_weight.dtype,
        sizes=(x.shape[1 - time], options.heads, x.shape[time], head_size, keys, head_size),
        mask=inputs.time_mask,
        padding=inputs.padding_mask,
        causal=_causal(options),
        scale=options.scale,
        p=options.p,
        differentiates=needs_grad(*inputs),
        is_autocast=is_autocast,
        is_block=True,
    )


def _around_pytorch(
    attend: Callable[..., Tensor], inputs: BlockInputs, options: BlockOptions
) -> Tensor:
    """Our op has a backward pass of its own, so it cannot hold PyTorch's attention."""

    def attend_heads(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        padding = inputs.padding_mask
        return attend(q, k, v, mask, padding, p=options.p, scale=options.scale, mask_hides=True)

    def drop(x: Tensor) -> Tensor:
        return torch.nn.functional.dropout(x, options.p)

    return block_around(attend_heads, drop, inputs, options)
