"""Apex's differentiable functions, with its positional arguments."""

from torch import Tensor

from torch_ext._ops.attention.autograd import BlockInputs
from torch_ext._ops.attention.block import attention_block
from torch_ext.functional import softmax_dropout

_Mask = Tensor | None


def self_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    scale: float,
    x: Tensor,
    Wqkv: Tensor,
    Wo: Tensor,
    bqkv: Tensor | None,
    bo: Tensor | None,
    mask: _Mask,
    is_additive_mask: bool,
    p: float,
) -> Tensor:
    inputs = BlockInputs(x, None, Wqkv, bqkv, None, None, Wo, bo)
    is_additive = is_additive_mask and not use_time_mask
    options = (use_time_mask, is_training, heads, p, is_additive, float(scale))
    return _block("self_attn_func", inputs, mask, *options)


def encdec_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    scale: float,
    xq: Tensor,
    xkv: Tensor,
    Wq: Tensor,
    Wkv: Tensor,
    Wo: Tensor,
    bq: Tensor | None,
    bkv: Tensor | None,
    bo: Tensor | None,
    mask: _Mask,
    p: float,
) -> Tensor:
    inputs = BlockInputs(xq, xkv, Wq, bq, Wkv, bkv, Wo, bo)
    options = (use_time_mask, is_training, heads, p)
    return _block("encdec_attn_func", inputs, mask, *options, scale=float(scale))


def fast_self_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    x: Tensor,
    Wqkv: Tensor,
    Wo: Tensor,
    bqkv: Tensor | None,
    bo: Tensor | None,
    pad_mask: _Mask,
    mask_additive: bool,
    p: float,
) -> Tensor:
    inputs = BlockInputs(x, None, Wqkv, bqkv, None, None, Wo, bo)
    options = (use_time_mask and not mask_additive, is_training, heads, p, mask_additive)
    return _block("fast_self_attn_func", inputs, pad_mask, *options)


def fast_self_attn_norm_add_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    Wqkv: Tensor,
    Wo: Tensor,
    pad_mask: _Mask,
    p: float,
) -> Tensor:
    inputs = BlockInputs(x, None, Wqkv, None, None, None, Wo, None, gamma, beta)
    op = "fast_self_attn_norm_add_func"
    return _block(op, inputs, pad_mask, use_time_mask, is_training, heads, p)


def fast_encdec_attn_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    xq: Tensor,
    xkv: Tensor,
    Wq: Tensor,
    Wkv: Tensor,
    Wo: Tensor,
    pad_mask: _Mask,
    p: float,
) -> Tensor:
    inputs = BlockInputs(xq, xkv, Wq, None, Wkv, None, Wo, None)
    return _block("fast_encdec_attn_func", inputs, pad_mask, use_time_mask, is_training, heads, p)


def fast_encdec_attn_norm_add_func(
    use_time_mask: bool,
    is_training: bool,
    heads: int,
    xq: Tensor,
    xkv: Tensor,
    gamma: Tensor,
    beta: Tensor,
    Wq: Tensor,
    Wkv: Tensor,
    Wo: Tensor,
    pad_mask: _Mask,
    p: float,
) -> Tensor:
    inputs = BlockInputs(xq, xkv, Wq, None, Wkv, None, Wo, None, gamma, beta)
    op = "fast_encdec_attn_norm_add_func"
    return _block(op, inputs, pad_mask, use_time_mask, is_training, heads, p)


def fast_mask_softmax_dropout_func(
    is_training: bool, heads: int, inputs: Tensor, pad_mask: _Mask, mask_additive: bool, p: float
) -> Tensor:
    op, heads = "fast_mask_softmax_dropout_func", int(heads)
    if inputs.dim() != 3 or heads <= 0 or inputs.shape[0] % heads != 0:
        raise ValueError(
            f"{op}: inputs must be [batch * heads, queries, keys] with {heads} heads, "
            f"but has shape {list(inputs.shape)}"
        )
    scores = inputs.unflatten(0, (inputs.shape[0] // heads, heads))
    if (mask := _checked(op, pad_mask, mask_additive)) is not None:
        if mask.shape != (expected := (scores.shape[0], scores.shape[3])):
            raise ValueError(
                f"{op}: pad_mask must have shape {list(expected)} (batch, keys), "
                f"but has {list(mask.shape)}"
            )
        mask = mask[:, None, None]
    return softmax_dropout(scores, mask, float(p), bool(is_training)).flatten(0, 1)


def _block(
    op: str,
    inputs: BlockInputs,
    mask: _Mask,
    is_time_mask: bool,
    is_training: bool,
    heads: int,
    p: float,
    is_additive: bool = False,
    scale: float | None = None,
) -> Tensor:
    mask = _checked(op, mask, is_additive)
    inputs = inputs._replace(time_mask=mask) if is_time_mask else inputs._replace(padding_mask=mask)
    return attention_block(op, inputs, int(heads), float(p), bool(is_training), scale=scale)


def _checked(op: str, mask: _Mask, is_additive: bool) -> _Mask:
    """An empty tensor stands for no mask too."""
    if mask is None or mask.numel() == 0:
        return None
    if mask.is_floating_point() != bool(is_additive):
        kind = "a float tensor if it is" if is_additive else "bool or uint8 unless it is"
        raise TypeError(f"{op}: the mask must be {kind} additive padding, but is {mask.dtype}")
    return mask
