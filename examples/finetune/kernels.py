"""Sees which kernels run, through PyTorch's profiler and torch_ext's own log."""

import contextlib
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from unittest import mock

import torch

# The op that PyTorch's attention chooses, and any op or kernel of ours or of a GPU's attention.
_OF_INTEREST = re.compile(r"aten::_scaled_dot_product|torch_ext::|^(?!aten::).*(fmha|flash|sdpa)")
_LOG_PREFIX = "torch_ext: "


@contextlib.contextmanager
def observe() -> Iterator[Counter[str]]:
    """How often each op and kernel ran, and each path was logged. Filled when the block ends."""
    counts: Counter[str] = Counter()
    if not torch.cuda.is_available():  # The profiler would log the missing GPU as an error.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.profiler.profile(acc_events=True) as profile, _logged_paths() as paths:
        yield counts
    counts.update(event.name for event in profile.events() if _OF_INTEREST.search(event.name))
    counts.update(paths)


@contextlib.contextmanager
def _logged_paths() -> Iterator[list[str]]:
    """C++ writes the log, so it is caught at the file descriptor. Other lines are passed on."""
    paths: list[str] = []
    with tempfile.TemporaryFile("w+") as log, mock.patch.dict(os.environ, TORCH_EXT_LOG="1"):
        terminal = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with contextlib.redirect_stderr(open(2, "w", buffering=1, closefd=False)):
                yield paths
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)
            log.seek(0)
            for line in log:
                if line.startswith(_LOG_PREFIX):
                    paths.append(line.rstrip())
                else:
                    sys.stderr.write(line)


def print_counts(counts: Counter[str]) -> None:
    for name, count in counts.items():
        short = re.sub(r"^void |\(anonymous namespace\)::|(?<=[\w>])\(.*\)$", "", name)
        print(f"{count:5} × {short}", flush=True)
