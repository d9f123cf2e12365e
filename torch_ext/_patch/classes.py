"""Gives a module our `forward` by changing its class, which leaves all of its state alone."""

import functools
from typing import Any, SupportsIndex

from torch.nn import Module
from torch.nn.utils import parametrize

from torch_ext._ops.common.arguments import FLOAT_TYPES

# By a module's id: None if it runs our op, and otherwise why it does not.
SkipReasons = dict[int, str | None]


def swap_class(module: Module, drop_in: type, original: type | None = None) -> str | None:
    """Gives `module` the methods of `drop_in`, or says why not.

    `drop_in` is either a subclass of `original`, or a plain class that holds only methods.
    """
    if "forward" in vars(module):
        return "its forward has been replaced on the instance"
    if isinstance(module, drop_in):
        return None
    cls = parametrize.type_before_parametrizations(module)
    if original is not None:
        for name in (name for name in vars(drop_in) if not name.startswith("__")):
            if getattr(cls, name, None) is not getattr(original, name, None):
                return f"{cls.__name__} overrides {name}"
    if reason := unsupported_weights(module):
        return reason
    new = drop_in if cls is original else _combine(cls, drop_in)
    if parametrize.is_parametrized(module):
        # PyTorch's own class stays outermost, where remove_parametrizations looks for it.
        new = type(type(module).__name__, (new,), dict(vars(type(module))))
    module.__class__ = new
    return None


def unsupported_weights(module: Module) -> str | None:
    for name, weight in module.named_parameters(recurse=False):
        if weight.dtype not in FLOAT_TYPES:
            return f"its {name} is {weight.dtype}"
    return None


@functools.cache
def _combine(cls: type, drop_in: type) -> type:
    """A subclass of both. It has the name of `cls`, by which transformers and FSDP find layers."""

    def reduce(module: Module, protocol: SupportsIndex) -> Any:
        # Pickle cannot look this class up, so it is told how to make it.
        return _blank, (cls, drop_in), *object.__reduce_ex__(module, max(2, int(protocol)))[2:]

    bases = (cls, drop_in) if issubclass(drop_in, Module) else (drop_in, cls)
    return type(cls.__name__, bases, {"__module__": __name__, "__reduce_ex__": reduce})


def _blank(cls: type, drop_in: type) -> Any:
    """An instance for pickle to fill. Stored models name this function."""
    combined: Any = _combine(cls, drop_in)
    return combined.__new__(combined)


def is_from_transformers(module: Module) -> bool:
    """Code from the Hub counts, whose package is `transformers_modules`."""
    packages = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
    return not packages.isdisjoint({"transformers", "transformers_modules"})
