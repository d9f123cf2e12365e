"""Gives a module our `forward` by changing its class, which leaves all of its state alone."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar, NoReturn, SupportsIndex

from torch.nn import Module
from torch.nn.utils import parametrize

from torch_ext._ops.common.arguments import FLOAT_TYPES

# By a module's id: None if it runs our op, and otherwise why it does not.
SkipReasons = dict[int, str | None]


class DropIn:
    """Methods that go in front of a stock class. Stored models name the subclasses."""

    # The stock methods whose work `forward` does.
    _replaces: ClassVar[tuple[str, ...]] = ("forward",)

    # Of the class that combines a drop-in with a stock class:
    _stock_class: ClassVar[Any]
    _stock_methods: ClassVar[tuple[tuple[str, Callable[..., Any]], ...]]

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile a patched {type(self).__name__}. "
            "Call torch_ext.unpatch(model) first."
        )


def stock_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the code that `module` had before it was patched.

    It may have been unpatched since: a wrapper around `forward` keeps the method that it wrapped.
    """
    cls = type(module)
    return getattr(cls, "_stock_class", cls).forward(module, *args, **kwargs)


def has_stock_methods(module: Any) -> bool:
    """Whether the methods that a drop-in replaces are still those that `patch` saw."""
    if not isinstance(module, DropIn):
        return False
    for name, method in module._stock_methods:
        if name == "forward":
            if module._stock_class.forward is not method:
                return False
        elif getattr(type(module), name) is not method or name in module.__dict__:
            return False
    return True


def swap_class(module: Module, drop_in: type[DropIn]) -> str | None:
    """Gives `module` the methods of `drop_in`, or says why not."""
    if isinstance(module, drop_in):
        return None
    if is_forward_replaced(module):
        return "its forward has been replaced on the instance"
    if reason := unsupported_weights(module):
        return reason
    new = _combine(parametrize.type_before_parametrizations(module), drop_in)
    if parametrize.is_parametrized(module):
        # PyTorch's own class stays outermost, where remove_parametrizations looks for it.
        new = type(type(module).__name__, (new,), dict(vars(type(module))))
    _set_class(module, new)
    return None


def restore_class(module: Module) -> None:
    if isinstance(module, DropIn):
        _set_class(module, _without_drop_in(type(module)))


def _set_class(module: Module, cls: Any) -> None:
    """A method of the old class that the instance holds becomes that of the new one."""
    held = [name for name in ("forward", "_old_forward") if _holds_own_forward(module, name)]
    module.__class__ = cls
    vars(module).update({name: MethodType(cls.forward, module) for name in held})


def _holds_own_forward(module: Module, name: str) -> bool:
    method = module.__dict__.get(name)
    if not isinstance(method, MethodType):
        return False
    return method.__func__ is type(module).forward and method.__self__ is module


def is_forward_replaced(module: Module) -> bool:
    """Whether a call may miss the `forward` of the module's class.

    accelerate's hooks only move tensors around `_old_forward`. When they are removed, that method
    stays on the instance as `forward`.
    """
    name = "_old_forward" if "_hf_hook" in module.__dict__ else "forward"
    return name in module.__dict__ and not _holds_own_forward(module, name)


def unwrapped(module: Any) -> Any:
    """What torch.compile, activation checkpointing or the first FSDP holds."""
    for name in ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"):
        if name in module._modules:
            return unwrapped(module._modules[name])
    return module


def _without_drop_in(cls: Any) -> type:
    """FSDP and parametrisations derive classes of their own from a patched one, which they keep."""
    if not hasattr(cls, "_stock_class"):
        return cls  # type: ignore[no-any-return]
    if "_stock_class" in vars(cls):
        return cls._stock_class  # type: ignore[no-any-return]
    return type(cls.__name__, tuple(map(_without_drop_in, cls.__bases__)), dict(vars(cls)))


def unsupported_weights(module: Module) -> str | None:
    for name, weight in module.named_parameters(recurse=False):
        if weight.dtype not in FLOAT_TYPES:
            return f"its {name} is {weight.dtype}"
    return None


class _PassesForStock(type):
    """Makes a patched class equal to its stock class, so a table that is keyed by class finds it.

    That is how `quantize_dynamic` and Opacus find an LSTM, which they would silently pass over.
    """

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("_stock_class", cls) is other

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_stock_class", cls))


def _combine(cls: type, drop_in: type) -> type:
    """A subclass of both, with the name and module of `cls`: transformers and fx go by those."""
    methods = tuple((name, getattr(cls, name)) for name in getattr(drop_in, "_replaces", ()))
    return _make_class(cls, drop_in, methods)


@functools.cache
def _make_class(cls: type, drop_in: type, methods: tuple[tuple[str, object], ...]) -> type:
    def reduce(module: Module, protocol: SupportsIndex) -> Any:
        # Pickle cannot look this class up, so it is told how to make it.
        return _blank, (cls, drop_in), *object.__reduce_ex__(module, max(2, int(protocol)))[2:]

    namespace = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__reduce_ex__": reduce,
        "_stock_class": cls,
        "_stock_methods": methods,
    }
    # Only torch.nn's LSTM, attention and RMSNorm pass for stock. FSDP2 caches its classes by class,
    # so a patched layer that did would lose its patch once a stock layer had been sharded.
    is_leaf = issubclass(drop_in, Module) and type(cls) is type
    return (_PassesForStock if is_leaf else type)(cls.__name__, (drop_in, cls), namespace)


def _blank(cls: type, drop_in: type) -> Any:
    """An instance for pickle to fill. Stored models name this function."""
    combined: Any = _combine(cls, drop_in)
    return combined.__new__(combined)


def is_from_transformers(module: Module) -> bool:
    """Code from the Hub counts, whose package is `transformers_modules`."""
    packages = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
    return not packages.isdisjoint({"transformers", "transformers_modules"})
