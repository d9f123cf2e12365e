"""Layers that have no registry: RMSNorm, SwiGLU MLPs and BERT's output blocks.

Each is known by its code, not by its name.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module
from transformers.activations import ACT2CLS

from torch_ext._ops.common.arguments import opmath_type
from torch_ext._ops.common.autograd import needs_grad
from torch_ext._patch.classes import (
    DropIn,
    SkipReasons,
    has_stock_methods,
    stock_forward,
    swap_class,
)
from torch_ext._patch.guards import (
    can_be_fused,
    forwards_of,
    has_hooks,
    is_wrapped,
    kernels_take,
    runs,
)
from torch_ext._patch.huggingface.formulas import agree, code_of, reference, with_sample_weights
from torch_ext._patch.residual import add_norm, unsupported_norm
from torch_ext.functional import rms_norm_forward, swiglu, swiglu_packed

_SILU = forwards_of(torch.nn.SiLU, ACT2CLS["silu"])


def _normalise(norm: Any, x: Tensor) -> Any:
    if has_stock_methods(norm):
        weight = norm.weight
        is_taken = weight is not None and kernels_take(x, weight, sharded=True)
        if is_taken and weight.shape == x.shape[-1:]:
            # The stock code saves only its fp32 copy, so callers may go on with `x += ...`.
            x = x.clone() if x.dtype.itemsize == 2 and needs_grad(x, weight) else x
            return type(norm).fused(norm, x, weight)
    return stock_forward(norm, x)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """In the type of `x`, whatever autocast says."""
    gamma = weight if weight.dtype == x.dtype else weight.to(opmath_type(x.dtype))
    return rms_norm_forward(x, gamma, eps)[0]


# A drop-in's `forward` has the stock one's names for its arguments.
class _LlamaNorm(DropIn):
    def forward(self, hidden_states: Tensor) -> Any:
        return _normalise(self, hidden_states)

    def fused(self: Any, x: Tensor, weight: Tensor) -> Tensor:
        wider = torch.promote_types(x.dtype, weight.dtype)
        return _rms_norm(x.to(wider), weight, self.variance_epsilon)


class _OlmoNorm(DropIn):
    def forward(self, hidden_states: Tensor) -> Any:
        return _normalise(self, hidden_states)

    def fused(self: Any, x: Tensor, weight: Tensor) -> Tensor:
        return _rms_norm(x, weight, self.variance_epsilon)


class _GemmaNorm(DropIn):
    _replaces: ClassVar[tuple[str, ...]] = ("forward", "_norm")

    def forward(self, x: Tensor) -> Any:
        return _normalise(self, x)

    def fused(self: Any, x: Tensor, weight: Tensor) -> Tensor:
        return _rms_norm(x, 1 + weight.to(opmath_type(x.dtype)), self.eps)


def is_plain_silu(activation: object) -> bool:
    return can_be_fused(activation, _SILU) and not is_wrapped("silu")


def _separate_mlp(mlp: Any, x: Tensor) -> Any:
    if not (has_stock_methods(mlp) and is_plain_silu(mlp.act_fn)):
        return stock_forward(mlp, x)
    # The projections are called as modules, so that LoRA and tensor-parallel hooks still act.
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    if kernels_take(gate, up, sharded=True) and (gate.dtype, gate.shape) == (up.dtype, up.shape):
        return mlp.down_proj(swiglu(up, gate=gate))
    return mlp.down_proj(mlp.act_fn(gate) * up)


class _LlamaMlp(DropIn):
    def forward(self, x: Tensor) -> Any:
        return _separate_mlp(self, x)


class _QwenVisionMlp(DropIn):
    def forward(self, hidden_state: Tensor) -> Any:
        return _separate_mlp(self, hidden_state)


class _PhiMlp(DropIn):
    def forward(self: Any, hidden_states: Tensor) -> Any:
        if not (has_stock_methods(self) and is_plain_silu(self.activation_fn)):
            return stock_forward(self, hidden_states)
        both = self.gate_up_proj(hidden_states)
        if kernels_take(both, sharded=True):
            return self.down_proj(swiglu_packed(both))
        gate, up = both.chunk(2, dim=-1)
        return self.down_proj(up * self.activation_fn(gate))


class _BertOutput(DropIn):
    def forward(self: Any, hidden_states: Tensor, input_tensor: Tensor) -> Any:
        if not has_stock_methods(self):
            return stock_forward(self, hidden_states, input_tensor)
        return add_norm(self.dense(hidden_states), input_tensor, self.dropout, self.LayerNorm)[0]


class _Formula(NamedTuple):
    family: str
    original: str
    drop_in: type[DropIn]
    reads: str  # The attribute that holds a norm's epsilon, an MLP's activation, or a LayerNorm.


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
_OUTPUTS = (_Formula("bert", "BertOutput", _BertOutput, "LayerNorm"),)


def patch(model: Module) -> SkipReasons:
    reasons: SkipReasons = {}
    for module in model.modules():
        children = dict(module.named_children()).keys()
        is_norm = any("RMSNorm" in cls.__name__ for cls in type(module).__mro__)
        if is_norm and not isinstance(module, torch.nn.RMSNorm):
            reasons[id(module)] = _patch_norm(module)
        elif "down_proj" in children and children & {"gate_proj", "gate_up_proj"}:
            reasons[id(module)] = _patch_mlp(module)
        elif children >= {"dense", "dropout", "LayerNorm"} and _recognise(module, _OUTPUTS):
            reasons[id(module)] = unsupported_norm(module.LayerNorm) or swap_class(
                module, _BertOutput
            )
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
    activation = getattr(mlp, formula.reads)
    if not runs(activation, _SILU):
        return f"its activation is {type(activation).__name__}, not SiLU"
    if has_hooks(activation):
        return "its activation has hooks, which would no longer be called"
    return swap_class(mlp, formula.drop_in)


def _recognise(module: Module, formulas: tuple[_Formula, ...]) -> _Formula | None:
    for formula in formulas:
        if isinstance(module, formula.drop_in):
            return formula
    for formula in formulas:
        original = reference(formula.family, formula.original)
        if hasattr(module, formula.reads) and all(
            code_of(getattr(type(module), name, None)) == code_of(getattr(original, name, name))
            for name in formula.drop_in._replaces
        ):
            return formula if _holds(cast(Any, formula), original.forward) else None
    return None


@functools.cache
def _holds(formula: _Formula, forward: Callable[..., Any]) -> bool:
    """Whether the reference class, whose `forward` this is, gives the drop-in's results."""

    def trial(sample: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        module: Any = object.__new__(reference(formula.family, formula.original))
        Module.__init__(module)
        # What any of the classes reads. Functions stand for the projections.
        module.weight, module.eps, module.variance_epsilon = sample(6), 1e-6, 1e-6
        module.act_fn = module.activation_fn = torch.nn.SiLU()
        module.dropout = torch.nn.Dropout(0.0)
        module.LayerNorm = with_sample_weights(torch.nn.LayerNorm(6), sample)
        module.gate_proj = module.gate_up_proj = module.dense = torch.neg
        module.up_proj, module.down_proj = torch.fliplr, torch.flipud
        inputs = sample(2 if formula in _OUTPUTS else 1, 4, 6)
        expected = forward(module, *inputs)
        swap_class(module, formula.drop_in)
        return expected, module.forward(*inputs)

    return agree(trial)
