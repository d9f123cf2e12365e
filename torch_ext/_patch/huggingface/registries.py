"""transformers picks attention and experts by a name in the config, which modules share."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel

from torch_ext._patch.classes import SkipReasons


def by_config(modules: Iterable[Module]) -> list[tuple[Any, list[Module]]]:
    groups: dict[int, tuple[Any, list[Module]]] = {}
    for module in modules:
        groups.setdefault(id(module.config), (module.config, []))[1].append(module)
    return list(groups.values())


def pretrained_models(model: Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def shared_reason(
    model: Module, modules: list[Module], skip_reason: Callable[[Any], str | None]
) -> SkipReasons:
    """One reason, or none, for modules that share a config: they can only be switched together."""
    reason = next(filter(None, map(skip_reason, modules)), None)
    if not any(modules[0] in owner.modules() for owner in pretrained_models(model)):
        reason = "its config also governs layers outside this module: patch the whole model"
    return dict.fromkeys(map(id, modules), reason)


def register_when_unpickled(modules: list[Module], function: Callable[..., Any]) -> None:
    """Unpickling a function imports its module, and so fills the registry in a new process."""
    for module in modules:
        vars(module)["_torch_ext_function"] = function
