"""A model's layers, and whether they can follow a `Layout` in place of transformers' mask.

All of it is checked at every call, because a model can be changed after it was patched.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from torch_ext._patch.classes import is_forward_replaced, unwrapped
from torch_ext._patch.guards import comes_from
from torch_ext._patch.huggingface import attention
from torch_ext._patch.huggingface.families import Family

_MASK_MAKERS = {
    name: function
    for name, function in vars(masking_utils).items()
    if name.startswith("create_") and name.endswith("_mask")
}


class Stack(NamedTuple):
    layers: list[Any]
    attentions: list[Any]  # One for each layer.
    carriers: list[Any]  # Every module through which the mask passes.
    last_packed: Any  # The module that `Family.spreads_after` names, or None.
    is_causal: bool
    windows: list[int | None]  # One for each layer.

    def mask_is_hooked(self) -> bool:
        """Whether a forward pre-hook might read the mask. FSDP's and ours do not."""
        for module in self.carriers:
            for hook in module._forward_pre_hooks.values():
                if not comes_from(hook, "torch.distributed.", "torch_ext."):
                    return True
        return False


def stack_of(model: Any, family: Family, home: str) -> Stack | str:
    """The stack, or why it needs transformers' masks. `home` is the family's Python module."""
    config = model.config
    unknown = "a layer has code of its own, or attention that is not patched"
    carriers = _modules_along(model, family.layers)
    if not carriers or not isinstance(carriers[-1], torch.nn.ModuleList) or not len(carriers[-1]):
        return unknown
    layers, attentions = [unwrapped(layer) for layer in carriers.pop()], []
    for layer in layers:
        inner = _modules_along(layer, family.attention)
        if not inner or not attention.REGISTRY.is_marked(inner[-1]):
            return unknown
        attentions.append(inner[-1])
        carriers += [layer, *inner]
    for module in carriers:
        is_stock = type(module).forward.__module__.startswith("transformers.models.")
        if not is_stock or is_forward_replaced(module):
            return unknown

    is_causal = config.is_decoder if family.is_causal is None else family.is_causal
    windows = [family.window(config, index) for index in range(len(layers))]
    if getattr(config, "is_causal", None) not in (None, is_causal):
        return f"its config has is_causal={config.is_causal}"
    for module, window in zip(attentions, windows, strict=True):
        own = (module.is_causal, getattr(module, "sliding_window", window))
        if module.config is not config or own != (is_causal, window):
            return "a layer's attention has other settings than the model's config"
    if not _makes_stock_masks(model, home):
        return "the code that makes its masks has been replaced"
    spreads = _modules_along(model, family.spreads_after) if family.spreads_after else []
    return Stack(layers, attentions, carriers, spreads[-1] if spreads else None, is_causal, windows)


def _makes_stock_masks(model: Any, home: str) -> bool:
    """People replace these to make a decoder look ahead, or to give it a mask of their own."""
    for name, function in _MASK_MAKERS.items():
        if getattr(sys.modules[home], name, function) is not function:
            return False
    method = getattr(type(model), "_create_attention_masks", None)  # BERT's
    if "_create_attention_masks" in model.__dict__ or (method and method.__module__ != home):
        return False
    name = attention.REGISTRY.name_in(model.config)
    return name in ("sdpa", "eager") and (
        masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[name] is getattr(masking_utils, f"{name}_mask")
    )


def _modules_along(module: Any, path: str) -> list[Any]:
    """Each module on the path, without PyTorch's wrappers. Empty if one is missing."""
    found = []
    for name in path.split("."):
        module = module[-1] if name == "-1" else getattr(module, name, None)
        if module is None:
            return []
        module = unwrapped(module)
        found.append(module)
    return found


def first_weight(model: Any) -> Tensor | None:
    """DataParallel's replicas have no parameters: they hold their weights as attributes."""
    weight: Tensor | None = next(model.parameters(), None)
    if weight is None:
        for module in model.modules():
            if isinstance(held := module.__dict__.get("weight"), Tensor):
                return held
    return weight
