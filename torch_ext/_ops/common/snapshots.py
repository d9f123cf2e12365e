"""Copies, for backward, of the caller's masks, lengths and group ends.

PyTorch converts such arguments before it saves them. So its users may change them in place after
forward, and may have made them under `inference_mode`, whose tensors cannot be saved.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

_SMALL = 2**14  # elements

# By the storage of a large mask: the view and version that were last copied, and that copy.
_shared: "weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Any, weakref.ref[Tensor]]]"
_shared = weakref.WeakKeyDictionary()


def snapshot(ctx: Any, tensor: Tensor | None) -> Tensor | None:
    """What a Function's forward saves in place of `tensor`. A learned mask is saved as it is."""
    if tensor is None or tensor.requires_grad or torch.compiler.is_compiling():
        return tensor
    # A compiler chooses for itself what to save. A node without edges has no backward pass.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not ctx.next_functions:
        return tensor
    if tensor.numel() <= _SMALL:
        return tensor.clone()
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if span < tensor.numel():  # It is expanded, or its rows overlap.
        return _shared_copy(tensor.as_strided([span], [1])).as_strided(shape, strides)
    return _shared_copy(tensor)


def _shared_copy(tensor: Tensor) -> Tensor:
    """All the layers that are given one mask hold one copy of it between them."""
    # An inference tensor has no version, and a CUDA graph must not write to memory from outside it.
    if tensor.is_inference() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return tensor.clone()
    storage = tensor.untyped_storage()
    state = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor._version)
    known = _shared.get(storage)
    copy = known[1]() if known is not None and known[0] == state else None
    if copy is None:
        copy = tensor.clone()
        _shared[storage] = (state, weakref.ref(copy))
    else:
        copy.data.copy_(tensor)  # The version does not count writes through NumPy or `.data`.
    return copy
