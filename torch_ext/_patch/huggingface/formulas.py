"""Recognises a formula in transformers, where each model has its own copy of the code.

A copy must match a reference in transformers instruction for instruction, and that reference must
give our results on sample data. So a change in either shows as a skip.
"""

import dis
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

# Takes a function that makes sample data of any shape, and returns the reference's result and ours.
Trial = Callable[[Callable[..., Tensor]], tuple[Any, Any]]


def reference(family: str, name: str) -> Any:
    """None if transformers no longer has it."""
    try:
        home = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    except ImportError:
        return None
    return getattr(home, name, None)


@functools.cache
def code_of(function: Any) -> object:
    """Its bytecode, and that of the functions that it names or wraps.

    Constants count by value, as a docstring shifts their numbers.
    """
    if not inspect.isfunction(function):
        return function
    steps = [(step.opname, step.argval) for step in dis.get_instructions(function)]
    named = (function.__globals__.get(name) for op, name in steps if op == "LOAD_GLOBAL")
    inner = [each for each in named if inspect.isfunction(each) and each is not function]
    siblings = [each for each in inner if each.__globals__ is function.__globals__]
    helpers = [[(s.opname, s.argval) for s in dis.get_instructions(each)] for each in siblings]
    return steps, helpers, code_of(getattr(function, "__wrapped__", None))


def with_sample_weights(module: Module, sample: Callable[..., Tensor]) -> Any:
    """For a trial, whose caller may be building models on meta, in 16 bits or uninitialised."""
    for owner in module.modules():
        for name, weight in owner.named_parameters(recurse=False):
            owner._parameters[name] = Parameter(sample(*weight.shape) / 2)
    return module.float()


def agree(trial: Trial, magnitudes: tuple[float, ...] = (1e-3, 1.0, 30.0)) -> bool:
    """Whether the two results are equal, on data small enough to show an epsilon and on large."""
    for magnitude in magnitudes:
        generator = torch.Generator().manual_seed(0)

        def sample(*shape: int, scale: float = magnitude, seeded: Any = generator) -> Tensor:
            return scale * torch.randn(shape, generator=seeded, dtype=torch.float32)

        try:
            with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
                expected, found = trial(sample)
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3 * magnitude)
        except Exception:  # Whatever went wrong, this is not the code that we know.
            return False
    return True
