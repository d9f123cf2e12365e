"""Whether a call may be sent to PyTorch's own kernels."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

Mode = Literal["auto", "own"]


def _checked(name: str, mode: str) -> str:
    if mode not in ("auto", "own"):
        raise ValueError(f'{name} must be "auto" or "own", but is {mode!r}')
    return mode


class _Block:
    """A `use_kernels` block. Two with one mode are distinct, as they may end in any order."""

    def __init__(self, mode: str) -> None:
        self.mode = mode


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_Block] = []


_default = _checked("torch_ext: TORCH_EXT_KERNELS", os.environ.get("TORCH_EXT_KERNELS") or "auto")
_all_blocks = [_Block(_default)]  # Those that are open in any thread, oldest first.
_thread = _Thread()


def current_mode() -> str:
    """A thread with no block of its own follows the newest of any thread.

    Checkpointing needs that, as it repeats a forward pass on autograd's thread.
    """
    return (_thread.blocks or _all_blocks)[-1].mode


def use_kernels(mode: Mode) -> AbstractContextManager[None]:
    """Chooses whether calls within a `with` block may fall back to PyTorch's kernels.

    Blocks nest, and apply under `torch.compile` too. A thread with no block of its own follows the
    newest open block of any thread. Outside all blocks the mode is that of the environment variable
    `TORCH_EXT_KERNELS` at import, or else `"auto"`.

    Args:
        mode (str): `"auto"` chooses a backend for each call of attention, the LSTM and grouped
            matmul. `"own"` keeps them on this package's kernels, except that
            `nn.MultiheadAttention` always hands nested tensors to PyTorch, and attention calls
            whatever has replaced `torch.nn.functional.scaled_dot_product_attention`.

    Returns:
        A context manager.

    Example:
        >>> lstm = torch_ext.nn.LSTM(16, 8)
        >>> with torch_ext.use_kernels("own"):
        ...     output, state = lstm(torch.randn(5, 3, 16))
    """
    return _using(_checked("use_kernels: mode", mode))


@contextmanager
def _using(mode: str) -> Iterator[None]:
    block, own_blocks = _Block(mode), _thread.blocks
    own_blocks.append(block)
    _all_blocks.append(block)
    try:
        yield
    finally:
        _all_blocks.remove(block)
        own_blocks.remove(block)
