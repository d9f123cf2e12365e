"""Dropout, a residual and a norm, as one op wherever the two modules allow it."""

from typing import Any

import torch
from torch import Tensor

from torch_ext._patch.classes import has_stock_methods
from torch_ext._patch.guards import can_be_fused, forwards_of, is_wrapped, kernels_take, runs
from torch_ext._patch.torch_modules import PatchedRmsNorm
from torch_ext.functional import dropout_add_layer_norm, dropout_add_rms_norm

_DROPOUT, _NORMS = forwards_of(torch.nn.Dropout), forwards_of(torch.nn.LayerNorm, PatchedRmsNorm)


def unsupported_norm(norm: Any) -> str | None:
    if not runs(norm, _NORMS):
        return f"its norm is {type(norm).__name__}, not PyTorch's LayerNorm or RMSNorm"
    return None


def add_norm(
    branch: Tensor, residual: Tensor, dropout: Any, norm: Any, prenorm: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`norm(total)` for `total = residual + dropout(branch)`, and with `prenorm` also `total`."""
    if not _can_fuse(branch, residual, dropout, norm):
        total = residual + dropout(branch)
        return norm(total), total
    options = {"p": dropout.p, "eps": norm.eps, "training": dropout.training, "prenorm": prenorm}
    if isinstance(norm, torch.nn.LayerNorm):
        out: Any = dropout_add_layer_norm(branch, residual, norm.weight, norm.bias, **options)
    else:
        out = dropout_add_rms_norm(branch, residual, norm.weight, **options)
    return (out[0], out[1]) if prenorm else (out, None)


def _can_fuse(branch: Tensor, residual: Tensor, dropout: Any, norm: Any) -> bool:
    return (
        can_be_fused(dropout, _DROPOUT)
        and can_be_fused(norm, _NORMS)
        and (isinstance(norm, torch.nn.LayerNorm) or has_stock_methods(norm))
        and not is_wrapped("dropout", "layer_norm", "rms_norm")
        and kernels_take(branch, residual, *norm._parameters.values(), sharded=True)
        and branch.shape == residual.shape
        and branch.shape[-1:] == tuple(norm.normalized_shape)
    )
