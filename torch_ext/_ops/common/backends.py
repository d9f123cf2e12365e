"""Backends, tables of rows, and the pure function that picks from them."""

import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from torch_ext._extension import bindings
from torch_ext._kernels import current_mode
from torch_ext._ops.common.compiler import PLAIN_TYPES, untraced
from torch_ext._ops.common.formula import is_transformed


class Facts(Hashable, Protocol):
    """A call, as plain values. Under torch.compile, sizes that vary between calls are None."""

    @property
    def dtype(self) -> torch.dtype: ...

    def options(self) -> Iterator[Enum]:
        """What the call asks for that a backend may lack. An option's value describes it."""


Call = TypeVar("Call", bound=Facts)

OURS = "our kernels"  # They take every call. C++ then picks the tensor cores or the general path.


@dataclass(frozen=True)
class Backend(Generic[Call]):
    """One of PyTorch's. An option that it does not declare rules it out."""

    name: str
    options: frozenset[Enum]
    needs: dict[str, Callable[[Call], bool]] = field(default_factory=dict)

    def unsupported_reason(self, call: Call) -> str | None:
        for option in call.options():
            if option not in self.options:
                return f"{self.name} does not take {option.value}"
        for need, is_met in self.needs.items():
            if not is_met(call):
                return f"{self.name} needs {need}"
        return None


@dataclass(frozen=True)
class Row(Generic[Call]):
    backend: Backend[Call] | None  # None is ours.
    reason: str  # Follows "because" in the log.
    applies: Callable[[Call], bool]


class Choice(NamedTuple):
    backend: str
    reason: str


class Table(Generic[Call]):
    """The first row that applies to a call, and whose backend supports it, decides."""

    def __init__(self, *rows: Row[Call]) -> None:
        self.rows = rows
        self.choose = functools.lru_cache(maxsize=4096)(self._choose)

    def _choose(self, call: Call) -> Choice:
        first_refusal = None
        for row in self.rows:
            if not row.applies(call):
                continue
            if row.backend is None:
                return Choice(OURS, first_refusal or row.reason)
            refusal = row.backend.unsupported_reason(call)
            if refusal is None:
                return Choice(row.backend.name, row.reason)
            first_refusal = first_refusal or refusal
        return Choice(OURS, first_refusal or "PyTorch has no faster kernel for this call")

    def decide(self, op: str, device: torch.device, call: Call) -> bool:
        """Whether the call goes to PyTorch. Prints the choice if TORCH_EXT_LOG=1."""
        backend, reason = self.choose(call)
        if os.environ.get("TORCH_EXT_LOG") == "1":
            line = f"torch_ext: {op}: {backend} on {device} in {call.dtype}, because {reason}"
            print(line, file=sys.stderr)
        return backend != OURS


def may_use_pytorch(*tensors: Tensor | None) -> bool:
    """Whether a call on these tensors may go to PyTorch at all.

    What is exported or traced keeps our ops, since it may run on another device. What is
    transformed takes the formula, since PyTorch's fused kernels lack some derivatives.
    """
    if current_mode() != "auto":
        return False
    for tensor in tensors:
        if tensor is not None and type(tensor) not in PLAIN_TYPES:
            return False
    return not _is_recorded()


@untraced
def _is_recorded() -> bool:
    return torch.compiler.is_exporting() or torch._C._is_tracing() or is_transformed()


@untraced
def compiler_redraws_dropout() -> bool:
    """Whether a compiled backward pass may repeat PyTorch's dropout with another mask."""
    config = torch._functorch.config
    return bool(config.activation_memory_budget < 1 or config.aggressive_recomputation)


class Gpu(NamedTuple):
    capability: int  # 10 * major + minor
    target: int  # The architecture of this build that it runs, likewise; 0 if there is none.
    multiprocessors: int


def gpu_of(op: str, device: torch.device) -> Gpu | None:
    if not torch.compiler.is_compiling():
        return describe_gpu(op, device)
    figures = _figures_of(op, device)
    return Gpu(*figures) if figures else None


@untraced
def _figures_of(op: str, device: torch.device) -> tuple[int, ...]:
    return tuple(describe_gpu(op, device) or ())


@functools.cache
def describe_gpu(op: str, device: torch.device) -> Gpu | None:
    """`op` opens the message if this build cannot run on the device."""
    return None if device.type in ("cpu", "meta") else Gpu(*bindings.describe_gpu(op, device))
