"""Explicit forward and backward passes, in the calling conventions of the operators they replace.

They have no autograd or autocast, and never fall back to PyTorch's kernels. Apex's 16 entry points
also take a 0-dim CPU tensor for a number or a flag, and an empty tensor for no mask.
"""

from torch_ext.raw._apex_attention import (
    additive_mask_softmax_dropout_backward,
    additive_mask_softmax_dropout_forward,
    encdec_multihead_attn_backward,
    encdec_multihead_attn_forward,
    encdec_multihead_attn_norm_add_backward,
    encdec_multihead_attn_norm_add_forward,
    mask_softmax_dropout_backward,
    mask_softmax_dropout_forward,
    self_attn_backward,
    self_attn_bias_additive_mask_backward,
    self_attn_bias_additive_mask_forward,
    self_attn_bias_backward,
    self_attn_bias_forward,
    self_attn_forward,
    self_attn_norm_add_backward,
    self_attn_norm_add_forward,
)
from torch_ext.raw._originals import (
    lstm_backward,
    lstm_forward,
    npu_groupmatmul_add_fp32,
    npu_rms_norm_backward_quant,
    rms_norm_backward,
    rms_norm_forward,
    swiglu_backward,
    swiglu_forward,
)

__all__ = [
    "additive_mask_softmax_dropout_backward",
    "additive_mask_softmax_dropout_forward",
    "encdec_multihead_attn_backward",
    "encdec_multihead_attn_forward",
    "encdec_multihead_attn_norm_add_backward",
    "encdec_multihead_attn_norm_add_forward",
    "lstm_backward",
    "lstm_forward",
    "mask_softmax_dropout_backward",
    "mask_softmax_dropout_forward",
    "npu_groupmatmul_add_fp32",
    "npu_rms_norm_backward_quant",
    "rms_norm_backward",
    "rms_norm_forward",
    "self_attn_backward",
    "self_attn_bias_additive_mask_backward",
    "self_attn_bias_additive_mask_forward",
    "self_attn_bias_backward",
    "self_attn_bias_forward",
    "self_attn_forward",
    "self_attn_norm_add_backward",
    "self_attn_norm_add_forward",
    "swiglu_backward",
    "swiglu_forward",
]
