"""Attention on PyTorch's own kernels, where `auto` sends it."""

import torch
from torch import Tensor
from torch.backends import cuda

from torch_ext._arguments import FLOAT_TYPES
from torch_ext._autograd import needs_grad
from torch_ext._routes import ATTENTION_ROUTES, Route, UndroppedAttention, first_route, may_route

# PyTorch's kernels scale the -inf of a causal mask too, in fp32.
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def may_route_attention(query: Tensor, p: float) -> bool:
    """The cheap part of the decision. Under torch.jit.trace, sizes are tensors."""
    return p == 0 and may_route(query) and not torch._C._is_tracing()


def attention_route(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    differentiates: bool,
) -> Route[UndroppedAttention] | None:
    """All have 4 dimensions. Bad arguments stay ours, since our messages name the cause."""
    batch, heads, queries, size = query.shape
    tensors = (query, key, value)
    is_plain = (
        query.dtype in FLOAT_TYPES
        and all(t.dtype == query.dtype and t.device == query.device for t in tensors)
        and all(t.numel() > 0 and t.stride(3) == 1 for t in tensors)
        and key.shape == value.shape
        and (key.shape[0], key.shape[3]) == (batch, size)
        and heads % key.shape[1] == 0
        and (scale is None or scale >= _SMALLEST_SCALE)
    )
    if not is_plain:
        return None
    call = UndroppedAttention(
        capability=torch.cuda.get_device_capability(query.device) if query.is_cuda else None,
        dtype=query.dtype,
        length=min(queries, key.shape[2]),
        head_size=size,
        is_masked=mask is not None,
        needs_grad=differentiates,
    )
    route = first_route(ATTENTION_ROUTES, call)
    # Asked last: most calls on a GPU have no route.
    if route is None or not _has_kernel(query, key, value, mask, is_causal, differentiates):
        return None
    return route


def library_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    mask = None if mask is None else _without_repeats(mask)
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, 0, is_causal, scale=scale, enable_gqa=_is_grouped(query, key)
    )


def _without_repeats(mask: Tensor) -> Tensor:
    """Undoes an `expand`, or PyTorch's copy of the mask would hold every repeat."""
    if 0 not in mask.stride():
        return mask
    return mask[tuple(slice(None) if step else slice(1) for step in mask.stride())]


def _is_grouped(query: Tensor, key: Tensor) -> bool:
    return query.shape[1] != key.shape[1]


def _has_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    differentiates: bool,
) -> bool:
    """Whether PyTorch would keep this op's promises."""
    if query.is_cuda:
        params = cuda.SDPAParams(query, key, value, None, 0.0, is_causal, _is_grouped(query, key))
        is_fused = cuda.can_use_flash_attention(params) or cuda.can_use_efficient_attention(params)
        is_aligned = all(_is_aligned(tensor) for tensor in (query, key, value))
        return is_fused and is_aligned and not torch.are_deterministic_algorithms_enabled()
    if not query.is_cpu or not cuda.flash_sdp_enabled():
        return False
    if mask is None:
        return True
    if not mask.is_cpu or is_causal:
        return False
    if mask.dtype == torch.bool:
        # It keeps a copy of the mask in floats, which must not be as large as all the scores.
        scores = (*query.shape[:3], key.shape[2])
        return query.shape[2] == 1 or _without_repeats(mask).shape != scores
    # Its backward loses a row's sum beside a bias of finfo.min.
    return mask.dtype == query.dtype and not differentiates and not needs_grad(mask)


def _is_aligned(tensor: Tensor) -> bool:
    return all(
        step * tensor.itemsize % 16 == 0 for step in (tensor.storage_offset(), *tensor.stride()[:3])
    )
