"""Apex's differentiable functions, with its positional arguments."""

from torch import Tensor

from torch_ext._ops.attention.autograd import BlockInputs, BlockOptions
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
    """`raw.self_attn_bias_forward` with autograd, a scale, and a mask of either kind."""
    inputs = BlockInputs(x, in_weight=Wqkv, in_bias=bqkv, out_weight=Wo, out_bias=bo)
    options = BlockOptions("self_attn_func", heads, p, scale=float(scale))
    is_additive = is_additive_mask and not use_time_mask
    return _block(inputs, options, is_training, mask, use_time_mask, is_additive)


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
    """`raw.encdec_multihead_attn_forward` with autograd, a scale and optional biases."""
    inputs = BlockInputs(
        xq,
        in_weight=Wq,
        in_bias=bq,
        memory=xkv,
        memory_weight=Wkv,
        memory_bias=bkv,
        out_weight=Wo,
        out_bias=bo,
    )
    options = BlockOptions("encdec_attn_func", heads, p, scale=float(scale))
    return _block(inputs, options, is_training, mask, use_time_mask)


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
    """`raw.self_attn_bias_forward` with autograd, and a mask of either kind."""
    inputs = BlockInputs(x, in_weight=Wqkv, in_bias=bqkv, out_weight=Wo, out_bias=bo)
    options = BlockOptions("fast_self_attn_func", heads, p)
    is_time_mask = use_time_mask and not mask_additive
    return _block(inputs, options, is_training, pad_mask, is_time_mask, mask_additive)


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
    """`raw.self_attn_norm_add_forward` with autograd."""
    inputs = BlockInputs(x, in_weight=Wqkv, out_weight=Wo, gamma=gamma, beta=beta)
    options = BlockOptions("fast_self_attn_norm_add_func", heads, p)
    return _block(inputs, options, is_training, pad_mask, use_time_mask)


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
    """`raw.encdec_multihead_attn_forward` with autograd."""
    inputs = BlockInputs(xq, in_weight=Wq, memory=xkv, memory_weight=Wkv, out_weight=Wo)
    options = BlockOptions("fast_encdec_attn_func", heads, p)
    return _block(inputs, options, is_training, pad_mask, use_time_mask)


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
    """`raw.encdec_multihead_attn_norm_add_forward` with autograd."""
    inputs = BlockInputs(
        xq, in_weight=Wq, memory=xkv, memory_weight=Wkv, out_weight=Wo, gamma=gamma, beta=beta
    )
    options = BlockOptions("fast_encdec_attn_norm_add_func", heads, p)
    return _block(inputs, options, is_training, pad_mask, use_time_mask)


def fast_mask_softmax_dropout_func(
    is_training: bool, heads: int, inputs: Tensor, pad_mask: _Mask, mask_additive: bool, p: float
) -> Tensor:
    """`raw.mask_softmax_dropout_forward` or its additive form, with autograd. Returns `Pd`."""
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
    inputs: BlockInputs,
    options: BlockOptions,
    is_training: bool,
    mask: _Mask,
    is_time_mask: bool,
    is_additive: bool = False,
) -> Tensor:
    """Apex's callers also pass numbers and flags as 0-dim tensors."""
    mask = _checked(options.op, mask, is_additive)
    inputs = inputs._replace(time_mask=mask) if is_time_mask else inputs._replace(padding_mask=mask)
    options = options._replace(heads=int(options.heads), p=float(options.p))
    return attention_block(inputs, options, bool(is_training))


def _checked(op: str, mask: _Mask, is_additive: bool) -> _Mask:
    """An empty tensor stands for no mask too."""
    if mask is None or mask.numel() == 0:
        return None
    if mask.is_floating_point() != bool(is_additive):
        kind = "a float tensor if it is" if is_additive else "bool or uint8 unless it is"
        raise TypeError(f"{op}: the mask must be {kind} additive padding, but is {mask.dtype}")
    return mask
