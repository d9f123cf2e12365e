"""The differentiable ops of attention on our kernels: the core, and the whole block."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._extension import ops
from torch_ext._ops.common.autograd import (
    Context,
    Gradients,
    define_function,
    define_op,
    final_derivative,
    needs_grad,
    scatter,
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> Tensor:
        keeps_remainder = any(ctx.needs_input_grad) and not arguments[0].is_cpu
        results: list[Tensor] = ops.attention_forward.default(*arguments, keeps_remainder)
        out, stats, remainder = results
        # Only the fused backward reads the output. Otherwise the caller may change it in place.
        output = (out, remainder) if remainder.dim() > 1 else (None, None)
        ctx.save_for_backward(*output, stats, *arguments[:6])
        ctx.options = arguments[6:]
        return out

    @staticmethod
    @final_derivative("scaled_dot_product_attention")
    def backward(ctx: Context, grad_out: Tensor) -> Gradients:
        wanted = (True, True, True, *ctx.needs_input_grad[3:])
        gradients = ops.attention_backward.default(
            grad_out, *ctx.saved_tensors, *ctx.options, wanted[3:5]
        )
        return scatter(gradients, wanted)


attention_op = define_function(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
    "Tensor? key_padding_mask, Tensor? dropout_key, float p, float? scale, int causal) -> Tensor",
    _Attention,
)


class BlockInputs(NamedTuple):
    """In the order of BlockInput in csrc/ops/attention/block.h, which says what each is."""

    input: Tensor
    memory: Tensor | None
    in_weight: Tensor
    in_bias: Tensor | None
    memory_weight: Tensor | None
    memory_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    padding_mask: Tensor | None = None
    time_mask: Tensor | None = None


_INPUTS = len(BlockInputs._fields)


@torch.enable_grad()
def _shape_of(tensor: Tensor) -> Tensor:
    """Zeros that take no memory. They stay in the graph, so that a double backward is noticed."""
    return tensor[:0].sum(dtype=tensor.dtype).expand(tensor.shape)


def _read_by_backward(tensors: Sequence[Any], needs_input_grad: Sequence[bool]) -> BlockInputs:
    """Of a frozen projection's input only the shape is kept, so that the caller may change it."""
    inputs, needs = BlockInputs._make(tensors), BlockInputs._make(needs_input_grad[:_INPUTS])
    if not needs.in_weight and inputs.gamma is None:
        inputs = inputs._replace(input=_shape_of(inputs.input))
    if not needs.memory_weight and inputs.memory is not None:
        inputs = inputs._replace(memory=_shape_of(inputs.memory))
    return inputs


class _AttentionBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> Tensor:
        inputs, (keys, *options) = arguments[:_INPUTS], arguments[_INPUTS:]
        results: list[Tensor] = ops.attention_block_forward.default(inputs, keys, *options)
        out, *saved = results
        ctx.save_for_backward(*_read_by_backward(inputs, ctx.needs_input_grad), keys, *saved)
        ctx.options = options
        return out

    @staticmethod
    @final_derivative("attention")
    def backward(ctx: Context, grad_out: Tensor) -> Gradients:
        tensors = ctx.saved_tensors
        inputs, (keys, *saved) = tensors[:_INPUTS], tensors[_INPUTS:]
        if torch.is_grad_enabled():
            # Autograd looks into `saved` but not into `inputs`, and would miss a double backward.
            saved += [tensor for tensor in inputs if tensor is not None]
        wanted = sum(1 << i for i, is_wanted in enumerate(ctx.needs_input_grad) if is_wanted)
        gradients = ops.attention_block_backward.default(
            grad_out, saved, wanted, inputs, keys, *ctx.options
        )
        return scatter(gradients, ctx.needs_input_grad)


def _run_block(*arguments: Any) -> Any:
    keeps_remainder = needs_grad(*arguments[:_INPUTS]) and not arguments[0].is_cpu
    return _AttentionBlock.apply(*arguments, keeps_remainder)  # type: ignore[no-untyped-call]


attention_block_op = define_op(
    f"attention_block({', '.join(f'Tensor? {name}' for name in BlockInputs._fields)}, "
    "Tensor? keys, str op, int heads, float p, float? scale, bool is_causal, bool is_interleaved, "
    "bool is_batch_first, bool has_own_residual_type) -> Tensor",
    _run_block,
)
