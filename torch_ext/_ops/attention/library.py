"""Attention on PyTorch's fused kernels: the facts of a call, and its translation."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ext._kernels import current_mode
from torch_ext._ops.attention.backends import (
    TABLE,
    AttentionCall,
    Causal,
    Mask,
    Switches,
    flash_takes,
)
from torch_ext._ops.attention.window import NO_WINDOW, Window, hidden_by_position
from torch_ext._ops.attention.wrappers import is_inside_replacement, is_intercepted, is_replaced
from torch_ext._ops.common.backends import (
    Gpu,
    compiler_redraws_dropout,
)
from torch_ext._ops.common.compiler import untraced

# PyTorch's kernels scale the -inf of a causal mask too, in fp32.
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def pytorch_attention_is_wrapped() -> bool:
    """Whether something intercepts `torch.nn.functional.scaled_dot_product_attention`.

    Attention must then go through that function. `context_parallel` is one such thing: without it,
    each rank would attend to its own shard alone.
    """
    if is_replaced():
        return not is_inside_replacement()
    return is_intercepted(current_mode() == "auto")


def describe_attention(
    gpu: Gpu,
    dtype: torch.dtype,
    *,
    sizes: tuple[int, ...],
    mask: Tensor | None,
    padding: Tensor | None,
    causal: int,
    scale: float | None,
    p: float,
    differentiates: bool,
    is_autocast: bool,
    is_block: bool,
) -> AttentionCall:
    """`sizes` are batch, heads, queries, head size, keys and value size. A mask has 2 or more."""
    batch, heads, queries, head_size, keys, value_size = sizes
    is_compiling = torch.compiler.is_compiling()
    is_square = queries == keys
    if is_compiling:
        is_square = torch.fx.experimental.symbolic_shapes.statically_known_true(is_square)
    if causal == Causal.LOWER_RIGHT and (queries == 1 or is_square):
        causal = Causal.NONE if queries == 1 else Causal.UPPER_LEFT
    return AttentionCall(
        gpu=gpu,
        dtype=dtype,
        head_size=head_size,
        value_size=value_size,
        batch=None if is_compiling else batch,
        heads=None if is_compiling else heads,
        queries=None if is_compiling else queries,
        keys=None if is_compiling else keys,
        has_one_query=queries == 1,
        is_square=is_square,
        is_empty=0 in sizes,
        mask=None if mask is None else _describe_mask(mask, batch, keys, is_padding=False),
        padding=None if padding is None else _describe_mask(padding, batch, keys, is_padding=True),
        causal=int(causal),
        has_plain_scale=scale is None or scale >= _SMALLEST_SCALE,
        has_dropout=p > 0,
        drops_all=p == 1,
        redraws_dropout=is_compiling and p > 0 and compiler_redraws_dropout(),
        needs_grad=differentiates,
        is_autocast=is_autocast,
        is_block=is_block,
        switches=Switches(*_switches()),
    )


def _describe_mask(mask: Tensor, batch: int, keys: int, is_padding: bool) -> Mask:
    shape, strides = mask.shape, mask.stride()
    is_learned = mask.requires_grad and torch.is_grad_enabled()
    has_items = is_padding or len(shape) > 2
    return Mask(
        mask.dtype,
        is_learned,
        by_item=batch == 1 or (has_items and shape[0] != 1 and strides[0] != 0),
        by_query=not is_padding and shape[-2] != 1 and (strides[-2] != 0 or is_learned),
        by_key=keys == 1 or (shape[-1] != 1 and strides[-1] != 0),
    )


@untraced
def _switches() -> tuple[bool, bool, bool]:
    return (
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_deterministic_algorithms_warn_only()
        and torch._C._get_deterministic_algorithms(),
    )


def goes_to_pytorch(op: str, device: torch.device, call: AttentionCall) -> bool:
    """Never from within a replacement of PyTorch's function, which would call us again."""
    return not is_replaced() and _decide(op, device, call)


@untraced
def _decide(op: str, device: torch.device, call: AttentionCall) -> bool:
    return TABLE.decide(op, device, call)


def attend_in_pytorch(
    call: AttentionCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    *,
    p: float,
    scale: float | None,
    mask_hides: bool = False,
    causal_bias: Tensor | None = None,
) -> Tensor:
    """The arguments have been checked. All but `padding` have 4 dimensions."""
    bias = _merged_bias(mask, padding, call.dtype, mask_hides)
    batch, heads, _, size = query.shape
    key_heads = key.shape[1]
    enable_gqa = stacks_heads = False
    if heads != key_heads:
        if flash_takes(call):
            enable_gqa = True
        elif call.has_one_query and call.causal == Causal.NONE:
            stacks_heads = True  # A group's heads pass for queries, so that no key is copied.
            query = query.reshape(batch, key_heads, -1, size)
            if bias is not None and bias.shape[1] != 1:
                bias = bias.reshape(bias.shape[0], key_heads, -1, bias.shape[3])
        else:
            key, value = (t.repeat_interleave(heads // key_heads, dim=1) for t in (key, value))

    out = torch.nn.functional.scaled_dot_product_attention(
        _aligned(query),
        _aligned(key),
        _aligned(value),
        causal_bias if call.causal == Causal.LOWER_RIGHT else bias,
        p,
        call.causal == Causal.UPPER_LEFT,
        scale=scale,
        enable_gqa=enable_gqa,
    )
    return out.reshape(batch, heads, 1, -1) if stacks_heads else out


def attend_through_wrapper(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    *,
    p: float,
    scale: float | None,
    causal: int,
    window: Window = NO_WINDOW,
    mask_hides: bool = False,
) -> Tensor:
    """Any call, as a user of PyTorch's function would make it. The arguments have been checked."""
    if padding is not None or mask_hides or (mask is not None and mask.is_floating_point()):
        mask = _merged_bias(mask, padding, query.dtype, mask_hides)
    is_causal = causal == Causal.UPPER_LEFT and mask is None and window == NO_WINDOW
    if not is_causal and (is_hidden := hidden_by_position(query, key, causal, window)) is not None:
        is_visible = ~is_hidden
        if mask is None or not mask.is_floating_point():
            mask = is_visible if mask is None else mask & is_visible
        else:
            mask = torch.where(is_visible, mask, -math.inf)
    # Only what differs from the defaults, as a wrapper may not take these keywords.
    keywords: dict[str, Any] = {} if scale is None else {"scale": scale}
    if query.shape[1] != key.shape[1]:
        keywords["enable_gqa"] = True
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, p, is_causal, **keywords
    )


def _merged_bias(
    mask: Tensor | None, padding: Tensor | None, dtype: torch.dtype, mask_hides: bool
) -> Tensor | None:
    bias = None if mask is None else _as_bias(mask, dtype, hides=mask_hides)
    if padding is None:
        return bias
    by_key = _as_bias(padding[:, None, None], dtype, hides=True)
    if bias is not None:
        return bias + by_key
    # Backward must not read the caller's own tensor, which torch.nn.MultiheadAttention copies.
    return by_key.clone() if padding.is_floating_point() and torch.is_grad_enabled() else by_key


def _as_bias(mask: Tensor, dtype: torch.dtype, hides: bool) -> Tensor:
    """Only -inf gives zeros for a query with no key: for cuDNN, PyTorch makes False a number."""
    if not mask.requires_grad and 0 in mask.stride():  # Or a copy would hold every repeat.
        mask = mask[tuple(slice(1) if step == 0 else slice(None) for step in mask.stride())]
    if not mask.is_floating_point():
        bias = mask.new_full(mask.shape, 0 if hides else -math.inf, dtype=dtype)
        return bias.masked_fill_(mask.bool(), -math.inf if hides else 0)
    # PyTorch aligns a mask's rows, but not its start.
    is_readable = mask.stride(3) == 1 and _starts_aligned(mask)
    return mask.to(dtype) if is_readable else _dense_copy(mask, dtype)


def _aligned(tensor: Tensor) -> Tensor:
    """PyTorch's fused kernels need dense rows that start on 16 bytes, and check only the first."""
    item, head, row, element = tensor.stride()
    if element != 1:
        return _dense_copy(tensor, tensor.dtype)
    if torch.compiler.is_compiling():  # Inductor aligns them.
        return tensor
    is_aligned = ((item | head | row | int(tensor.storage_offset())) * tensor.itemsize) % 16 == 0
    return tensor if is_aligned and item and head and row else _dense_copy(tensor, tensor.dtype)


def _starts_aligned(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or tensor.storage_offset() * tensor.itemsize % 16 == 0


def _dense_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
