"""Attention, through transformers' registries of attention functions and of masks.

"sdpa" becomes our attention. "eager" must return its weights, so it gets our softmax-dropout.
"""

import contextlib
import functools
import inspect
import re
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.utils.import_utils import is_tracing

from torch_ext._ops.attention.library import prefers_a_dense_mask
from torch_ext._ops.common.autocast import autocast_type, widen_mask
from torch_ext._patch.classes import SkipReasons, is_from_transformers
from torch_ext._patch.huggingface import registries
from torch_ext.functional import scaled_dot_product_attention, softmax_dropout

_FUSED, _FUSED_COMPACT, _EAGER = "torch_ext_sdpa", "torch_ext_compact_sdpa", "torch_ext_eager"

# These models' layers pass the mask on without reading it, so it need not be a tensor.
COMPACT_FAMILIES = ("gpt2", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe")


class _CausalPadding(NamedTuple):
    """A causal mask with padding, in linear memory. No tensor, so it cannot be taken for one."""

    hidden: Tensor  # [batch, keys]

    def dense(self) -> Tensor:
        """The mask that transformers makes for "sdpa", in which True attends."""
        return (~self.hidden)[:, None, None].expand(-1, 1, self.hidden.shape[1], -1).tril()


def attend(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | _CausalPadding | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    _check_options(options)
    mask, padding, causal = None, None, False
    if attention_mask is None:
        # A single query comes last, and sees every key.
        wanted = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if wanted and query.shape[2] > 1:
            causal = True
    elif isinstance(attention_mask, _CausalPadding):
        if prefers_a_dense_mask(query, value, attention_mask.hidden):
            mask = attention_mask.dense()
        else:
            padding, causal = attention_mask.hidden, True
    elif _is_padding(attention_mask, query):
        padding = ~attention_mask[:, 0, 0]
    else:
        mask = attention_mask
    if position_bias is not None:
        if padding is not None:
            mask, padding = ~padding[:, None, None], None
        mask = _with_bias(mask, position_bias, key.dtype)
    out = scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout,
        causal,
        scale=scaling,
        enable_gqa=True,
        key_padding_mask=padding,
    )
    return out.transpose(1, 2).contiguous(), None


def attend_with_weights(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    _check_options(options)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    scores, mask = query @ key.mT, attention_mask
    if position_bias is not None:
        mask = position_bias if mask is None else position_bias + mask
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        # Eager attention adds its mask, whatever the type.
        mask = mask if mask.is_floating_point() else mask.to(scores.dtype)
        mask = widen_mask(mask, autocast_type(scores))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    weights = softmax_dropout(scores, mask, dropout, module.training, scale=scale)
    return (weights @ value).transpose(1, 2).contiguous(), weights


def _check_options(options: dict[str, Any]) -> None:
    for name in ("softcap", "s_aux", "sinks"):
        if options.get(name) is not None:
            raise ValueError(
                f"patch: {name} must be None in a patched model, but is {options[name]}. "
                'Call model.set_attn_implementation("eager").'
            )


def _is_padding(mask: Tensor, query: Tensor) -> bool:
    """Whether `mask` is boolean, and the same for every head and query of a batch item."""
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[:2] != (query.shape[0], 1):
        return False
    return mask.shape[2] == 1 or mask.stride(2) == 0


def _with_bias(mask: Tensor | None, bias: Tensor, dtype: torch.dtype) -> Tensor:
    if mask is None:
        return bias
    if mask.dtype != torch.bool:
        return bias + mask
    # A floor, as in transformers, where a row with nothing visible comes out uniform.
    return torch.where(mask, bias, max(torch.finfo(dtype).min, torch.finfo(bias.dtype).min))


def make_mask(*, compact: bool = False, **request: Any) -> Tensor | _CausalPadding | None:
    """What "sdpa" gets, but plain padding is not spread over queries and keys.

    Packed documents and sliding windows arrive in `mask_function`, and get their full mask.
    """
    visible: Tensor | None = request.get("attention_mask")
    queries, keys = request["q_length"], request["kv_length"]
    starts_at_zero = _is_zero(request.get("kv_offset", 0))
    if visible is not None and visible.shape[1:] == (keys,) and starts_at_zero:
        pattern = request.get("mask_function")
        if pattern is masking_utils.bidirectional_mask_function:
            if request.get("allow_is_bidirectional_skip") and _is_whole(visible):
                return None
            return visible[:, None, None].expand(request["batch_size"], 1, queries, keys)
        is_square = _is_zero(request.get("q_offset", 0)) and queries == keys
        is_causal = pattern is masking_utils.causal_mask_function
        if compact and is_causal and is_square and request.get("allow_is_causal_skip"):
            hidden = (~visible).expand(request["batch_size"], keys)
            return None if _is_whole(visible) else _CausalPadding(hidden)
    full: Tensor | None = masking_utils.sdpa_mask(**request)
    return full


def _is_zero(offset: Tensor | int) -> bool:
    """False for a static cache's offset, a tensor that the host would have to wait for."""
    return not isinstance(offset, Tensor) and offset == 0


def _is_whole(visible: Tensor) -> bool:
    return not is_tracing(visible) and bool(visible.all())


for _name, _attend, _make_mask in (
    (_FUSED, attend, make_mask),
    (_FUSED_COMPACT, attend, functools.partial(make_mask, compact=True)),
    (_EAGER, attend_with_weights, masking_utils.eager_mask),
):
    AttentionInterface.register(_name, _attend)
    AttentionMaskInterface.register(_name, _make_mask)


def patch(model: Module) -> SkipReasons:
    reasons: SkipReasons = {
        id(module): "it does not go through transformers' attention registry"
        for module in model.modules()
        if _is_unregistered(module)
    }
    users = [module for module in model.modules() if _uses_registry(module)]
    for config, modules in registries.by_config(users):
        reasons |= registries.shared_reason(model, modules, functools.partial(_skip_reason, model))
        if reasons[id(modules[0])] is not None:
            continue
        if config._attn_implementation in ("eager", _EAGER):
            name = _EAGER
        else:
            name = _FUSED_COMPACT if _never_looks_at_masks(model) else _FUSED
        # Not the property, which would also switch the configs inside this one.
        config._attn_implementation_internal = name
        registries.register_when_unpickled(modules, attend)
    return reasons


def _uses_registry(module: Module) -> bool:
    cls: type = type(module)
    return hasattr(module, "config") and _class_uses_registry(cls)


@functools.cache
def _class_uses_registry(cls: type) -> bool:
    forwards = (inspect.unwrap(vars(c)["forward"]) for c in cls.__mro__ if "forward" in vars(c))
    codes = (forward.__code__ for forward in forwards if inspect.isfunction(forward))
    return any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


def _is_unregistered(module: Module) -> bool:
    """Whether `module` is attention that bypasses the registry.

    Modules that wrap attention are often named "Attention" too, so only the innermost counts.
    """

    def attends(each: Module) -> bool:
        return _uses_registry(each) or type(each).__name__.endswith("Attention")

    if not is_from_transformers(module) or _uses_registry(module):
        return False
    return attends(module) and sum(map(attends, module.modules())) == 1


def _skip_reason(model: Module, module: Any) -> str | None:
    config = module.config
    current = config._attn_implementation
    if current in (_FUSED, _FUSED_COMPACT, _EAGER):
        return None
    if getattr(module, "sinks", None) is not None:
        return "it has attention sinks"
    if getattr(config, "attn_logit_softcapping", None) is not None:
        return "it caps its scores"
    if current not in ("sdpa", "eager"):
        return f'it runs "{current}", and only "sdpa" and "eager" are replaced'
    if current == "eager":
        owners = [owner for owner in registries.pretrained_models(model) if owner.config is config]
        if not owners or not all(owner._supports_sdpa for owner in owners):
            return 'its model does not support "sdpa", so its formula may be its own'
        if getattr(config, "output_attentions", False):
            return 'its config sets output_attentions, which transformers allows only with "eager"'
        if hasattr(module, "reorder_and_upcast_attn"):  # GPT-2's one use of the name
            return "it has reorder_and_upcast_attn" if module.reorder_and_upcast_attn else None
    cls: type = type(module)
    if _compares_name(cls, current):
        return f'its model has code that runs only under the name "{current}"'
    return None


@functools.cache
def _compares_name(cls: type, name: str) -> bool:
    """Whether the model's source compares `_attn_implementation` with `name`.

    The mask functions that the model imports from transformers count as its source.
    """
    homes = [sys.modules.get(base.__module__) for base in filter(_class_uses_registry, cls.__mro__)]
    sources: list[Any] = [home for home in homes if home is not None]
    sources += [
        value
        for home in sources
        for value in vars(home).values()
        if inspect.isfunction(value) and value.__module__ == masking_utils.__name__
    ]
    for source in sources:
        with contextlib.suppress(OSError, TypeError):  # Written in a notebook, for example.
            text = inspect.getsource(source)
            if re.search(rf'_attn_implementation (==|!=|in|not in) .*"{name}"', text):
                return True
    return False


def _never_looks_at_masks(model: Module) -> bool:
    """Whether only known code lies between the making of a mask and the attention function."""
    known = {f"transformers.models.{family}.modeling_{family}" for family in COMPACT_FAMILIES}
    known |= {"transformers.modeling_layers", Module.forward.__module__}
    return all(
        type(module).forward.__module__ in known and "forward" not in vars(module)
        for owner in registries.pretrained_models(model)
        for module in owner.modules()
        if any(map(_uses_registry, module.modules()))
    )
