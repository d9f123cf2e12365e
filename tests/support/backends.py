"""Runs a call on our kernels or on PyTorch's, whatever the tables of the default prefer.

`Case.check` uses these to run each case on every backend that declares support for it. That covers
all that the default sends to PyTorch on any GPU, however the tables' rows change.
"""

import contextlib
import warnings
from unittest import mock

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias

import torch_ext
from torch_ext._ops.common.backends import Table

_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@contextlib.contextmanager
def choosing(pytorch):
    """Under `auto`, with all that PyTorch supports sent there, or nothing. Yields those calls."""
    supported = []

    def decide(table, op, device, call):
        backends = {id(row.backend): row.backend for row in table.rows if row.backend}
        if all(backend.unsupported_reason(call) for backend in backends.values()):
            return False
        supported.append(call)
        return pytorch

    with torch_ext.use_kernels("auto"), mock.patch.object(Table, "decide", decide):
        yield supported


@contextlib.contextmanager
def only_fused_kernels():
    """On a GPU, an error where PyTorch would hold all the scores, or warn of an LSTM's weights."""
    with sdpa_kernel(_FUSED), warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights")
        yield


@contextlib.contextmanager
def exact_libraries():
    """Stands in for PyTorch's GPU kernels, so that only the translation to them is judged.

    Each stand-in refuses what the kernel would, and computes in float64. Dropout at a rate below 1
    drops nothing, as its masks would be PyTorch's own. Yields the rates that were asked for.
    """
    rates = []
    attend, lstm = functional.scaled_dot_product_attention, torch.lstm

    def exact_attention(query, key, value, mask, p, is_causal, *, scale, enable_gqa):
        for tensor in (query, key, value):
            assert tensor.dim() == 4
            assert tensor.stride(3) == 1
            steps = (tensor.storage_offset(), *tensor.stride()[:3])
            assert query.shape[3] % 8 or all(step * tensor.itemsize % 16 == 0 for step in steps)
        if isinstance(mask, CausalBias):
            assert (mask.seq_len_q, mask.seq_len_kv) == (query.shape[2], key.shape[2])
            assert mask.seq_len_q <= mask.seq_len_kv
            mask = mask._materialize(query.device)
        elif mask is not None:
            assert (mask.dtype, mask.shape[3], mask.stride(3)) == (query.dtype, key.shape[2], 1)
            assert not is_causal
            assert not enable_gqa
            mask = mask.double()
        assert not enable_gqa or query.itemsize == 2
        rates.append(p)
        wide = (tensor.double() for tensor in (query, key, value))
        return attend(*wide, mask, 0, is_causal, scale=scale, enable_gqa=enable_gqa).to(query.dtype)

    def exact_lstm(input, *arguments):
        is_packed = isinstance(arguments[0], torch.Tensor)
        batch_sizes, arguments = arguments[:is_packed], arguments[is_packed:]
        state, weights, has_biases, layers, p, training, *flags = arguments
        tensors = (input, *state, *weights)
        assert {tensor.dtype for tensor in tensors} == {input.dtype} != {torch.bfloat16}
        assert all(tensor.is_contiguous() for tensor in tensors[1:])
        assert training or not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
        rates.append(p)
        x, h, c, *weights = (tensor.double() for tensor in tensors)
        with torch.backends.cudnn.flags(enabled=False):
            results = lstm(x, *batch_sizes, (h, c), weights, has_biases, layers, 0, False, *flags)
        return tuple(result.to(input.dtype) for result in results)

    def no_dropout(input, p):
        rates.append(p)
        return input * 0 if p == 1 else input

    def exact_layer_norm(input, shape, weight, bias):
        x = input.double()
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        return ((x - mean) * (variance + 1e-5).rsqrt() * weight + bias).to(input.dtype)

    with (
        mock.patch.object(functional, "scaled_dot_product_attention", exact_attention),
        # The builtin too, or the stand-in would count as a user's wrapper around it.
        mock.patch.object(torch._C._nn, "scaled_dot_product_attention", exact_attention),
        mock.patch.object(functional, "dropout", no_dropout),
        mock.patch.object(functional, "layer_norm", exact_layer_norm),
        mock.patch.object(torch, "lstm", exact_lstm),
    ):
        yield rates


def recording_backend(graphs):
    """A backend for torch.compile, like aot_eager. It appends the code of each graph it makes."""
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    def record(module, _):
        graphs.append(module.code)
        return make_boxed_func(module.forward)

    return aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
