"""Puts our attention under Apex's import names."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

from torch_ext import nn, raw
from torch_ext.integrations.apex import _functions
from torch_ext.raw import _apex_attention

_PACKAGE = "apex.contrib.multihead_attn"
_EXPORTS = (
    nn.SelfMultiheadAttn,
    nn.EncdecMultiheadAttn,
    _functions.fast_mask_softmax_dropout_func,
)
_SUBMODULES = {
    "self_multihead_attn": nn.SelfMultiheadAttn,
    "encdec_multihead_attn": nn.EncdecMultiheadAttn,
    "self_multihead_attn_func": _functions.self_attn_func,
    "encdec_multihead_attn_func": _functions.encdec_attn_func,
    "mask_softmax_dropout_func": _functions.fast_mask_softmax_dropout_func,
    "fast_self_multihead_attn_func": _functions.fast_self_attn_func,
    "fast_self_multihead_attn_norm_add_func": _functions.fast_self_attn_norm_add_func,
    "fast_encdec_multihead_attn_func": _functions.fast_encdec_attn_func,
    "fast_encdec_multihead_attn_norm_add_func": _functions.fast_encdec_attn_norm_add_func,
}


def install() -> None:
    """Makes `fast_multihead_attn` and `apex.contrib.multihead_attn` import ours.

    Call it before they are imported. It changes only this process and writes no file. An installed
    Apex keeps all its other parts.

    Example:
        >>> torch_ext.integrations.apex.install()
        >>> from apex.contrib.multihead_attn import SelfMultiheadAttn
        >>> SelfMultiheadAttn is torch_ext.nn.SelfMultiheadAttn
        True
    """
    for parent in ("apex", "apex.contrib"):
        if parent in sys.modules or find_spec(parent) is not None:
            importlib.import_module(parent)
        else:
            _publish(parent, is_package=True)
    _publish(_PACKAGE, *_EXPORTS, is_package=True)
    for name, member in _SUBMODULES.items():
        _publish(f"{_PACKAGE}.{name}", member)
    entry_points = [getattr(raw, name) for name in raw.__all__ if hasattr(_apex_attention, name)]
    _publish("fast_multihead_attn", *entry_points)


def _publish(name: str, *members: Any, is_package: bool = False) -> None:
    module: ModuleType | None = sys.modules.get(name)
    if module is None or getattr(module.__spec__, "origin", None) != "torch_ext":
        module = module_from_spec(ModuleSpec(name, None, origin="torch_ext", is_package=is_package))
        vars(module).update({member.__name__: member for member in members})
        sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
