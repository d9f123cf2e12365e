"""torch.nn's transformer layers, with fused residual norms, and its encoder without padding."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from torch_ext._patch.classes import (
    DropIn,
    SkipReasons,
    has_stock_methods,
    is_forward_replaced,
    stock_forward,
    swap_class,
    unwrapped,
)
from torch_ext._patch.guards import can_be_fused, forwards_of, hooks_go_by_row, kernels_take
from torch_ext._patch.layout import STAYS_PADDED, UNPADS, Layout, unpadded
from torch_ext._patch.residual import add_norm
from torch_ext._patch.torch_modules import PatchedAttention, can_attend, changed_method

# A layer's branch, with the dropout and the norm that belong to it.
_Block = tuple[Callable[[Tensor], Tensor], Module, Module]
_ATTENTION = forwards_of(PatchedAttention)


class _EncoderLayer(DropIn):
    _replaces: ClassVar[tuple[str, ...]] = ("forward", "_sa_block", "_ff_block")

    def forward(
        self: Any,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | Layout | None = None,
        is_causal: bool = False,
    ) -> Any:
        # In eval mode PyTorch has a kernel for the whole layer.
        is_ours = self.training and has_stock_methods(self) and kernels_take(src)
        if not (is_ours or isinstance(src_key_padding_mask, Layout)):
            return stock_forward(self, src, src_mask, src_key_padding_mask, is_causal)
        mask, padding = src_mask, src_key_padding_mask
        if not can_be_fused(self.self_attn, _ATTENTION):  # Other code gets what PyTorch passes.
            mask, padding = _additive(mask, src.dtype), _additive(padding, src.dtype)
        attend = _attention(self.self_attn, None, mask, padding, is_causal)
        blocks = [(attend, self.dropout1, self.norm1), (_mlp(self), self.dropout2, self.norm2)]
        return _run_blocks(src, blocks, self.norm_first)


class _DecoderLayer(DropIn):
    _replaces: ClassVar[tuple[str, ...]] = ("forward", "_sa_block", "_mha_block", "_ff_block")

    def forward(
        self: Any,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        if not (has_stock_methods(self) and kernels_take(tgt, memory)):
            masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
            return stock_forward(self, tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        own = _attention(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = _attention(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        blocks = [
            (own, self.dropout1, self.norm1),
            (cross, self.dropout2, self.norm2),
            (_mlp(self), self.dropout3, self.norm3),
        ]
        return _run_blocks(tgt, blocks, self.norm_first)


def _attention(
    module: Module, memory: Tensor | None, mask: Any, padding: Any, is_causal: bool
) -> Callable[[Tensor], Any]:
    def attend(x: Tensor) -> Any:
        source = x if memory is None else memory
        masks = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": is_causal}
        return module(x, source, source, need_weights=False, **masks)[0]

    return attend


def _additive(mask: Any, dtype: torch.dtype) -> Any:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


def _mlp(layer: Any) -> Callable[[Tensor], Any]:
    return lambda x: layer.linear2(layer.dropout(layer.activation(layer.linear1(x))))


def _run_blocks(x: Any, blocks: Sequence[_Block], norm_first: bool) -> Any:
    if not norm_first:
        for branch, dropout, norm in blocks:
            x = add_norm(branch(x), x, dropout, norm)[0]
        return x
    # A block's dropout and residual join the next block's norm.
    normalised = blocks[0][2](x)
    for (branch, dropout, _), (_, _, next_norm) in itertools.pairwise(blocks):
        normalised, x = add_norm(branch(normalised), x, dropout, next_norm, prenorm=True)
    branch, dropout, _ = blocks[-1]
    return x + dropout(branch(normalised))


class _Encoder(DropIn):
    def forward(
        self: Any,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Any:
        layout = _layout_of(self, src, mask, src_key_padding_mask, is_causal)
        if layout is None or layout.real_tokens is None:
            return stock_forward(self, src, mask, src_key_padding_mask, is_causal)
        batch = 0 if self.layers[0].self_attn.batch_first else 1
        x = layout.pack(src.transpose(0, batch)).transpose(0, batch)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=layout)
        if self.norm is not None:
            x = self.norm(x)
        return layout.spread(x.transpose(0, batch)).transpose(0, batch).contiguous()


def _layout_of(
    encoder: Any, src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool | None
) -> Layout | None:
    """None for a call that cannot be unpadded, and for bad arguments, which PyTorch reports."""
    if not isinstance(padding, Tensor) or not has_stock_methods(encoder):
        return None
    if not kernels_take(src) or src.dim() != 3 or _padded_layer(encoder) is not None:
        return None
    if not all(can_attend(layer.self_attn, src) for layer in encoder.layers):
        return None
    if hooks_go_by_row(encoder.layers):
        return None
    shape = src.shape[:2] if encoder.layers[0].self_attn.batch_first else src.shape[1::-1]
    if padding.shape != shape or not _is_a_mask(padding) or (mask is None and is_causal):
        return None
    checks = [_only_hides(padding)] if padding.is_floating_point() else []
    if mask is not None:
        if mask.shape != (shape[1], shape[1]) or not _is_a_mask(mask):
            return None
        if not is_causal:  # Or the caller vouches for it.
            future = torch.ones_like(mask, dtype=torch.bool).triu(1)
            checks += [((mask != 0) == future).all(), _only_hides(mask)]
    return unpadded(padding == 0, mask is not None, torch.stack(checks).all() if checks else None)


def _is_a_mask(mask: Tensor) -> bool:
    return (mask.dtype == torch.bool or mask.is_floating_point()) and not mask.requires_grad


def _only_hides(mask: Tensor) -> Tensor:
    return ((mask == 0) | (mask == (-torch.inf if mask.is_floating_point() else True))).all()


def _padded_layer(encoder: Any) -> str | None:
    """Why the encoder's layers cannot take packed tokens."""
    for layer in map(unwrapped, encoder.layers):
        attention = getattr(layer, "self_attn", None)
        if not _is_ours(layer, _EncoderLayer):
            return "a layer has code of its own"
        if attention is None or not _is_ours(attention, PatchedAttention):
            return "a layer's attention is not patched"
        if attention.bias_k is not None or attention.add_zero_attn:
            return "a layer's attention adds keys"
    return None if len(encoder.layers) else "it has no layers"


def _is_ours(module: Module, drop_in: type[DropIn]) -> bool:
    return (
        not is_forward_replaced(module)
        and has_stock_methods(module)
        and isinstance(module, drop_in)
    )


def patch(model: Module, unpad: bool) -> SkipReasons:
    reasons: SkipReasons = {}
    layers = (
        (torch.nn.TransformerEncoderLayer, _EncoderLayer),
        (torch.nn.TransformerDecoderLayer, _DecoderLayer),
    )
    for module in model.modules():
        for stock, drop_in in layers:
            if isinstance(module, stock):
                reasons[id(module)] = _swap(module, stock, drop_in)
    for module in model.modules():
        if unpad and isinstance(module, torch.nn.TransformerEncoder):
            reason = _padded_layer(module) or _swap(module, torch.nn.TransformerEncoder, _Encoder)
            if reason is None:
                vars(module)[UNPADS] = True
            else:
                reasons[id(module)] = f"{STAYS_PADDED}, as {reason}"
    return reasons


def _swap(module: Module, stock: type[Module], drop_in: type[DropIn]) -> str | None:
    if isinstance(module, drop_in):
        return None
    return changed_method(module, stock, list(drop_in._replaces)) or swap_class(module, drop_in)
