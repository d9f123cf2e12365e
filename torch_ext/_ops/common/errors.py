"""Errors for bad arguments to the functions and modules that stand in for PyTorch's.

PyTorch raises one of several built-in types for such a mistake, depending on which line meets it
first. These derive from all of them, so that an `except` clause written for PyTorch still catches.
"""


class ShapeError(RuntimeError, ValueError, AssertionError, IndexError):
    """A tensor's rank or size is wrong."""


class ArgumentTypeError(TypeError, RuntimeError, ValueError, AssertionError, AttributeError):
    """An argument is no tensor, or a tensor of the wrong dtype."""
