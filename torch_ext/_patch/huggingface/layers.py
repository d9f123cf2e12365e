"""RMSNorm and SwiGLU MLPs, which have no registry.

Each model has its own copy of these classes. A copy is known by its code, not its name: it must be,
instruction for instruction, that of a class whose formula is written out below.
"""

import dis
import functools
import importlib
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.activations import ACT2CLS

from torch_ext._ops.common.arguments import opmath_type
from torch_ext._patch.classes import SkipReasons, swap_class
from torch_ext.functional import rms_norm_forward, swiglu, swiglu_packed


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """In the type of `x`, whatever autocast says."""
    gamma = weight if weight.dtype == x.dtype else weight.to(opmath_type(x.dtype))
    return rms_norm_forward(x, gamma, eps)[0]


class _LlamaNorm:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        wider = torch.promote_types(hidden_states.dtype, weight.dtype)
        return _norm(hidden_states.to(wider), weight, self.variance_epsilon)


class _OlmoNorm:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return _norm(hidden_states, self.weight, self.variance_epsilon)


class _GemmaNorm:
    def forward(self: Any, x: Tensor) -> Tensor:
        return _norm(x, 1 + self.weight.to(opmath_type(x.dtype)), self.eps)


def _separate_mlp(mlp: Any, x: Tensor) -> Any:
    # The projections are called as modules, so that LoRA and tensor-parallel hooks still act.
    gate = mlp.gate_proj(x)
    return mlp.down_proj(swiglu(mlp.up_proj(x), gate=gate))


class _LlamaMlp:
    def forward(self, x: Tensor) -> Any:
        return _separate_mlp(self, x)


class _QwenVisionMlp:
    def forward(self, hidden_state: Tensor) -> Any:
        return _separate_mlp(self, hidden_state)


class _PhiMlp:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        return self.down_proj(swiglu_packed(self.gate_up_proj(hidden_states)))


class _Formula(NamedTuple):
    family: str
    original: str
    drop_in: type
    reads: str  # The attribute that holds a norm's epsilon, or an MLP's activation.


_NORMS = (
    _Formula("llama", "LlamaRMSNorm", _LlamaNorm, "variance_epsilon"),
    _Formula("olmo2", "Olmo2RMSNorm", _OlmoNorm, "variance_epsilon"),
    _Formula("gemma", "GemmaRMSNorm", _GemmaNorm, "eps"),
)
_MLPS = (
    _Formula("llama", "LlamaMLP", _LlamaMlp, "act_fn"),
    _Formula("qwen2_5_vl", "Qwen2_5_VLMLP", _QwenVisionMlp, "act_fn"),
    _Formula("phi3", "Phi3MLP", _PhiMlp, "activation_fn"),
)


def patch(model: Module) -> SkipReasons:
    reasons: SkipReasons = {}
    for module in model.modules():
        children = dict(module.named_children()).keys()
        is_norm = any("RMSNorm" in cls.__name__ for cls in type(module).__mro__)
        if is_norm and not isinstance(module, torch.nn.RMSNorm):
            reasons[id(module)] = _patch_norm(module)
        elif "down_proj" in children and children & {"gate_proj", "gate_up_proj"}:
            reasons[id(module)] = _patch_mlp(module)
    return reasons


def _patch_norm(norm: Module) -> str | None:
    formula = _recognise(norm, _NORMS)
    if formula is None:
        return f"the formula of {type(norm).__name__} is not one that we know"
    if not isinstance(norm.weight, Tensor) or norm.weight.dim() != 1:
        return "its weight is not a vector"
    return swap_class(norm, formula.drop_in)


def _patch_mlp(mlp: Module) -> str | None:
    formula = _recognise(mlp, _MLPS)
    if formula is None:
        return f"the formula of {type(mlp).__name__} is not one that we know"
    return unsupported_activation(getattr(mlp, formula.reads)) or swap_class(mlp, formula.drop_in)


def unsupported_activation(activation: Any) -> str | None:
    if type(activation) not in (torch.nn.SiLU, ACT2CLS["silu"]):
        return f"its activation is {type(activation).__name__}, not SiLU"
    if activation._forward_hooks or activation._forward_pre_hooks or activation._backward_hooks:
        return "its activation has hooks, which would no longer be called"
    return None


def _recognise(module: Module, formulas: tuple[_Formula, ...]) -> _Formula | None:
    for formula in formulas:
        if isinstance(module, formula.drop_in):
            return formula
    cls: type = type(module)
    for formula in formulas:
        if hasattr(module, formula.reads) and _code_of(cls) == _original_code(formula):
            return formula
    return None


def _original_code(formula: _Formula) -> list[object]:
    source = f"transformers.models.{formula.family}.modeling_{formula.family}"
    return _code_of(getattr(importlib.import_module(source), formula.original))


@functools.cache
def _code_of(cls: type) -> list[object]:
    """The bytecode of its forward pass. Constants count by value, as a docstring shifts them."""
    methods = [getattr(cls, name) for name in ("forward", "_norm") if hasattr(cls, name)]
    methods += [inspect.unwrap(method) for method in methods]  # A decorator's code says little.
    return [
        [(step.opname, step.argval) for step in dis.get_instructions(method)]
        if inspect.isfunction(method)
        else method
        for method in methods
    ]
