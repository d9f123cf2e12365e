"""Experts, through transformers' registry: two grouped products with SwiGLU between them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.integrations import moe

from torch_ext._ops.common.autocast import autocast_type
from torch_ext._ops.grouped.function import grouped_linear
from torch_ext._patch.classes import SkipReasons, is_from_transformers, unsupported_weights
from torch_ext._patch.huggingface import registries
from torch_ext._patch.huggingface.layers import unsupported_activation
from torch_ext.functional import swiglu_packed

_NAME = "torch_ext"
_SAME_FORMULA = ("eager", "auto", "grouped_mm", "batched_mm", _NAME)


def run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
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
    return is_default and unsupported_activation(experts.act_fn) is None


moe.ALL_EXPERTS_FUNCTIONS.register(_NAME, run_experts)


def patch(model: Module) -> SkipReasons:
    reasons: SkipReasons = {
        id(module): "it does not go through transformers' registry of experts"
        for module in model.modules()
        if type(module).__name__.endswith("Experts") and is_from_transformers(module)
    }
    for config, modules in registries.by_config(filter(_uses_registry, model.modules())):
        reasons |= registries.shared_reason(model, modules, _skip_reason)
        if reasons[id(modules[0])] is None:
            config._experts_implementation_internal = _NAME
            registries.register_when_unpickled(modules, run_experts)
    return reasons


def _uses_registry(module: Module) -> bool:
    """Whether `module` has the attributes that the decorator `use_experts_implementation` sets."""
    return all(hasattr(module, name) for name in ("config", "is_transposed", "_apply_gate"))


def _skip_reason(experts: Any) -> str | None:
    if (current := experts.config._experts_implementation) not in _SAME_FORMULA:
        return f'it runs "{current}", which is not replaced'
    return unsupported_weights(experts)
