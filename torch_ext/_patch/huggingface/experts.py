"""Experts, through transformers' registry: two grouped products with SwiGLU between them."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.integrations import moe

from torch_ext._ops.common.autocast import autocast_type
from torch_ext._ops.grouped.function import grouped_linear
from torch_ext._patch.classes import SkipReasons, unsupported_weights
from torch_ext._patch.guards import kernels_take
from torch_ext._patch.huggingface.layers import is_plain_silu
from torch_ext._patch.huggingface.registries import Function, Registry
from torch_ext._stored import FORMER_EXPERTS_NAMES
from torch_ext.functional import swiglu_packed

# What the decorator `use_experts_implementation` can say about experts. We follow all of it.
_OPTIONS = {"has_bias", "has_gate", "has_post_expert_norm", "is_concatenated", "is_transposed"}


def run_experts(stock: Function, experts: Any, *args: Any, **kwargs: Any) -> Any:
    """What a marked module calls. Stored models name this function."""
    names = ("hidden_states", "top_k_index", "top_k_weights")
    call = dict(zip(names, args, strict=False)) | kwargs
    if len(args) + len(kwargs) == len(names) and all(name in call for name in names):
        tensors = (call["hidden_states"], call["top_k_weights"], *experts._parameters.values())
        if kernels_take(*tensors):
            return _run(experts, **call)
    return stock(experts, *args, **kwargs)


def _run(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    # Under expert parallelism, an index past the last expert means another rank's. Those rows sort
    # to the end, where the products give zeros.
    chosen, order = top_k_index.flatten().sort(stable=True)
    indices = torch.arange(experts.num_experts, device=chosen.device, dtype=chosen.dtype)
    ends = torch.searchsorted(chosen, indices, right=True)

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        rows = rows.to(weight.dtype) if autocast_type(rows) is None else rows
        return grouped_linear(rows, weight, bias, ends, True, is_transposed=experts.is_transposed)

    rows = hidden_states[order // top_k_index.shape[-1]]
    if not experts.has_gate:
        rows = experts.act_fn(project(rows, "up_proj"))
    elif _gates_with_swiglu(experts):
        rows = swiglu_packed(project(rows, "gate_up_proj"))
    else:
        rows = experts._apply_gate(project(rows, "gate_up_proj"))
    rows = project(rows, "down_proj")
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows, chosen.clamp(max=experts.num_experts - 1))

    unsorted = torch.empty_like(rows).index_copy_(0, order, rows)
    by_token = unsorted.view(*top_k_index.shape, rows.shape[-1])
    return (by_token * top_k_weights.unsqueeze(-1)).sum(dim=1).to(hidden_states.dtype)


def _gates_with_swiglu(experts: Any) -> bool:
    is_default = getattr(experts._apply_gate, "__func__", None) is moe._default_apply_gate
    return is_default and is_plain_silu(experts.act_fn)


REGISTRY = Registry(
    moe.ALL_EXPERTS_FUNCTIONS,
    "_experts_implementation",
    tuple(
        name
        for name in ("auto", "batched_mm", "grouped_mm")
        if moe.ALL_EXPERTS_FUNCTIONS.get(name) is getattr(moe, f"{name}_experts_forward", name)
    ),
    run_experts,
    FORMER_EXPERTS_NAMES,
)


def patch(model: Module) -> SkipReasons:
    reasons: SkipReasons = {}
    for module in model.modules():
        if all(hasattr(module, name) for name in ("config", "_apply_gate", *_OPTIONS)):
            reasons[id(module)] = _skip_reason(module)
            if reasons[id(module)] is None:
                REGISTRY.mark(module)
    return reasons


def _skip_reason(experts: Any) -> str | None:
    options = set(inspect.signature(moe.use_experts_implementation).parameters)
    if new := options - _OPTIONS - {"experts_class", "experts_interface"}:
        return f"transformers' experts have an option that we do not know: {min(new)}"
    return REGISTRY.unsupported_name(experts.config) or unsupported_weights(experts)
