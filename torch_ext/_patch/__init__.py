"""`patch` makes an existing model run our operators, and `unpatch` undoes that."""

import torch
from torch.nn import Module

from torch_ext._patch import torch_layers, torch_modules
from torch_ext._patch.classes import SkipReasons, is_from_transformers, restore_class
from torch_ext._patch.fallbacks import fallback_reason
from torch_ext._patch.layout import STAYS_PADDED, UNPADS
from torch_ext._patch.report import Report


def patch(model: Module, *, unpad: bool = False) -> Report:
    """Makes `model` run our operators wherever they compute the same thing.

    It works in place, and a second call changes nothing. Every module stays the object that it was,
    with its parameters, hooks and `state_dict` keys. Where our kernels cannot serve a call, a
    patched module runs its original code.

    Args:
        model (Module): Any module. Its `MultiheadAttention`, `LSTM`, `RMSNorm` and transformer
            layers are patched, and so are the attention, norms, gated MLPs and experts of
            transformers models.
        unpad (bool): If True, a model that is given a padding mask runs its layers on the real
            tokens alone. Results at real tokens stay, but **hidden states at padded positions
            become zero**. It stays on until `unpatch`.

    Returns:
        A `Report` of what was patched, and why anything was skipped.

    Example:
        >>> torch_ext.patch(torch.nn.TransformerDecoderLayer(64, 4))
        torch_ext.patch: 3 patched, 0 skipped
          patched the model itself
          patched self_attn
          patched multihead_attn
    """
    _check_model("patch", model)
    reasons = torch_modules.patch(model) | torch_layers.patch(model, unpad)
    head_sizes = {
        id(module): module.head_dim
        for module in model.modules()
        if isinstance(module, torch.nn.MultiheadAttention)
    }
    if any(map(is_from_transformers, model.modules())):
        from torch_ext._patch import huggingface  # transformers is optional

        reasons = huggingface.patch(model, unpad) | reasons
        head_sizes |= huggingface.head_sizes(model)
    reasons = _unknown_classes(model) | reasons

    listed = {name: module for name, module in model.named_modules() if id(module) in reasons}
    skipped = {name: reason for name, m in listed.items() if (reason := reasons[id(m)])}
    patched = {name: module for name, module in listed.items() if name not in skipped}
    fallbacks = {name: fallback_reason(m, head_sizes.get(id(m))) for name, m in patched.items()}
    unpadded = [name for name, module in model.named_modules() if UNPADS in vars(module)]
    if unpad and not unpadded and not any(STAYS_PADDED in reason for reason in skipped.values()):
        skipped.setdefault("", f"{STAYS_PADDED}, as it holds no model that unpad knows")
    return Report(list(patched), skipped, {n: why for n, why in fallbacks.items() if why}, unpadded)


def unpatch(model: Module) -> None:
    """Undoes `patch`, in place: the classes, the configs and the results are the stock ones again.

    A module that was built from a class of `torch_ext.nn` stays one.

    Args:
        model (Module): A patched model, a part of one, or any other module.

    Example:
        >>> lstm = torch.nn.LSTM(8, 8)
        >>> report = torch_ext.patch(lstm)
        >>> torch_ext.unpatch(lstm)
        >>> type(lstm) is torch.nn.LSTM
        True
    """
    _check_model("unpatch", model)
    if any(map(is_from_transformers, model.modules())):
        from torch_ext._patch import huggingface

        huggingface.unpatch(model)
    for module in model.modules():
        restore_class(module)
        vars(module).pop(UNPADS, None)


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module, but is {type(model).__name__}")


def _unknown_classes(model: Module) -> SkipReasons:
    """The modules that, by their names, a user would expect to be patched.

    What wraps attention is often named "Attention" too, so only the innermost of a kind counts.
    """
    reasons: SkipReasons = {}
    for kind in ("attention", "experts", "lstm", "rmsnorm"):
        named = {m for m in model.modules() if type(m).__name__.lower().endswith(kind)}
        for module in named:
            cls = type(module)
            if len(named.intersection(module.modules())) == 1:
                reasons[id(module)] = f"{cls.__module__}.{cls.__name__} has code of its own"
    return reasons
