"""transformers picks attention and experts from a registry, by a name in the model's config.

Much of its code compares that name, so the name stays. Instead the registry's entries look for a
mark on the module that calls them, and do as before where there is none.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn import Module

Function = Callable[..., Any]

# Holds our function. Unpickling that imports its module, and so sets up the registry again.
_MARK = "_torch_ext_function"


def _in_front_of(stock: Function) -> Function:
    def choose(module: Any, *args: Any, **kwargs: Any) -> Any:
        if (ours := getattr(module, _MARK, None)) is None:
            return stock(module, *args, **kwargs)
        return ours(stock, module, *args, **kwargs)

    return choose


class Registry:
    """Our hold on one of transformers' registries.

    Args:
        interface: The registry.
        setting: The attribute of a config that holds the name.
        names: The registered names under which a marked module calls `ours`. So does "eager".
        ours: Takes the stock function, and then that function's arguments.
        former_names: The stock name for each name that stored models may hold.
    """

    def __init__(
        self,
        interface: Any,
        setting: str,
        names: tuple[str, ...],
        ours: Function,
        former_names: dict[str, str],
    ) -> None:
        self._interface, self._setting, self._ours = interface, setting, ours
        self._former_names = former_names
        self._stock = {name: interface[name] for name in names}
        self._entries = {name: _in_front_of(stock) for name, stock in self._stock.items()}
        for name, entry in self._entries.items():
            interface.register(name, entry)

        # "eager" has no entry: a model passes its own function as the default.
        get_interface = type(interface).get_interface

        @functools.wraps(get_interface)
        def get_any_interface(registry: Any, name: str, default: Function) -> Any:
            name = former_names.get(name, name)
            function = get_interface(registry, name, default)
            return _in_front_of(function) if name == "eager" else function

        type(interface).get_interface = get_any_interface

    def name_in(self, config: Any) -> str:
        name: str = getattr(config, self._setting)
        return self._former_names.get(name, name)

    def stock_function(self, name: str) -> Function | None:
        """What we stand in front of under `name`. None if another function has the name now."""
        is_ours = name in self._entries and self._interface[name] is self._entries[name]
        return self._stock[name] if is_ours else None

    def unsupported_name(self, config: Any) -> str | None:
        name = self.name_in(config)
        if name == "eager" or self.stock_function(name) is not None:
            return None
        return f'it runs "{name}", which is not a function of transformers that we replace'

    def is_marked(self, module: Module) -> bool:
        return getattr(module, _MARK, None) is self._ours

    def mark(self, module: Module) -> None:
        vars(module)[_MARK] = self._ours
        self._rename(module.config)

    def unmark(self, model: Module) -> None:
        for module in model.modules():
            if vars(module).get(_MARK) is self._ours:
                del vars(module)[_MARK]
                self._rename(module.config)

    def _rename(self, config: Any) -> None:
        # Not by the property, which would also set the configs inside this one.
        setattr(config, f"{self._setting}_internal", self.name_in(config))
