"""The differentiable ops of attention on our kernels: the core, and the whole block."""

import re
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
    def forward(
        ctx: Context,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        padding: Tensor | None,
        seed: Tensor | None,
        p: float,
        scale: float | None,
        causal: int,
    ) -> Tensor:
        operands = (query, key, value, mask, padding, seed)
        ctx.options = {"p": p, "scale": scale, "causal": causal}
        keeps_remainder = any(ctx.needs_input_grad) and not query.is_cpu
        results: list[Tensor] = ops.attention_forward.default(
            *operands, **ctx.options, keeps_remainder=keeps_remainder
        )
        out, stats, remainder = results
        # Only the fused backward reads the output. Otherwise the caller may change it in place.
        output = (out, remainder) if remainder.dim() > 1 else (None, None)
        ctx.save_for_backward(*output, stats, *operands)
        return out

    @staticmethod
    @final_derivative("scaled_dot_product_attention")
    def backward(ctx: Context, grad_out: Tensor) -> Gradients:
        _query, _key, _value, wants_mask, wants_padding, *others = ctx.needs_input_grad
        gradients = ops.attention_backward.default(
            grad_out, *ctx.saved_tensors, **ctx.options, wants_mask_grad=(wants_mask, wants_padding)
        )
        return scatter(gradients, (True, True, True, wants_mask, wants_padding, *others))


attention_op = define_function(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
    "Tensor? key_padding_mask, Tensor? dropout_key, float p, float? scale, int causal) -> Tensor",
    _Attention,
)


class BlockInputs(NamedTuple):
    """The tensors of an attention block: csrc/ops/attention/block.h says what each is."""

    input: Tensor
    in_weight: Tensor
    out_weight: Tensor
    in_bias: Tensor | None = None
    out_bias: Tensor | None = None
    memory: Tensor | None = None
    memory_weight: Tensor | None = None
    memory_bias: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    padding_mask: Tensor | None = None
    time_mask: Tensor | None = None


class BlockOptions(NamedTuple):
    op: str  # The name that messages open with.
    heads: int
    p: float
    scale: float | None = None
    is_causal: bool = False
    is_interleaved: bool = True  # Packed rows are [heads, 3, head size], not [3, heads, head size].
    is_batch_first: bool = False
    has_own_residual_type: bool = False  # Under autocast, the input and output keep their type.


@torch.enable_grad()
def _shape_of(tensor: Tensor) -> Tensor:
    """Zeros that take no memory. They stay in the graph, so that a double backward is noticed."""
    return tensor[:0].sum(dtype=tensor.dtype).expand(tensor.shape)


def _read_by_backward(inputs: BlockInputs, wanted: list[str]) -> BlockInputs:
    """Of a frozen projection's input only the shape is kept, so that the caller may change it."""
    if "in_weight" not in wanted and inputs.gamma is None:
        inputs = inputs._replace(input=_shape_of(inputs.input))
    if "memory_weight" not in wanted and inputs.memory is not None:
        inputs = inputs._replace(memory=_shape_of(inputs.memory))
    return inputs


class _AttentionBlock(torch.autograd.Function):
    """The inputs come one by one, as autograd does not look into a tuple."""

    @staticmethod
    def forward(
        ctx: Context, options: dict[str, Any], seeds: Tensor | None, *tensors: Any
    ) -> Tensor:
        inputs = BlockInputs(*tensors)
        results: list[Tensor] = ops.multihead_attention_forward.default(
            **inputs._asdict(), seeds=seeds, **options
        )
        out, *state = results
        _options, _seeds, *needs = ctx.needs_input_grad
        ctx.wanted = [name for name, need in zip(inputs._fields, needs, strict=True) if need]
        ctx.options = options
        ctx.save_for_backward(*_read_by_backward(inputs, ctx.wanted), seeds, *state)
        return out

    @staticmethod
    @final_derivative("attention")
    def backward(ctx: Context, grad_out: Tensor) -> Gradients:
        saved = iter(ctx.saved_tensors)
        inputs = {name: next(saved) for name in BlockInputs._fields}
        seeds, *state = saved
        gradients = ops.multihead_attention_backward.default(
            grad_out, state, ctx.wanted, **inputs, seeds=seeds, **ctx.options
        )
        return scatter(gradients, ctx.needs_input_grad)


_BLOCK_SCHEMA = (
    "attention_block(Tensor? input, Tensor? memory, Tensor? in_weight, Tensor? in_bias, "
    "Tensor? memory_weight, Tensor? memory_bias, Tensor? out_weight, Tensor? out_bias, "
    "Tensor? gamma, Tensor? beta, Tensor? padding_mask, Tensor? time_mask, Tensor? keys, str op, "
    "int heads, float p, float? scale, bool is_causal, bool is_interleaved, bool is_batch_first, "
    "bool has_own_residual_type) -> Tensor"
)
_BLOCK_ARGUMENTS = re.findall(r"(\w+)[,)]", _BLOCK_SCHEMA)


def _run_block(*arguments: Any) -> Any:
    given = dict(zip(_BLOCK_ARGUMENTS, arguments, strict=True))
    inputs, seeds = [given.pop(name) for name in BlockInputs._fields], given.pop("keys")
    given["keeps_remainder"] = needs_grad(*inputs) and not inputs[0].is_cpu
    return _AttentionBlock.apply(given, seeds, *inputs)  # type: ignore[no-untyped-call]


_attention_block = define_op(_BLOCK_SCHEMA, _run_block)


def attention_block_op(inputs: BlockInputs, options: BlockOptions, seeds: Tensor | None) -> Tensor:
    given = {**inputs._asdict(), "keys": seeds, **options._asdict()}
    out: Tensor = _attention_block(*[given[name] for name in _BLOCK_ARGUMENTS])
    return out
