"""Ways to see what a call does besides returning its results."""

import os
import subprocess
import sys
import textwrap

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import layouts
from tests.support.devices import ROOT


def allocated_bytes(function):
    """The sum of all that `function` takes from PyTorch's CPU allocator, freed or not."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = profile.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


def recorded(simulator, case, layout=layouts.contiguous):
    """What the simulator counts in one forward and backward, without the placing of operands."""
    operands = case.place("sim", layout)
    with simulator.record() as run:
        case.step(operands)
    return run


class OpCalls(TorchDispatchMode):
    """Collects (op, args, kwargs) for the ops of one namespace that reach a backend."""

    def __init__(self, namespace):
        super().__init__()
        self.namespace = namespace
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == self.namespace:
            self.calls.append((op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


def saved_for_backward(case, device):
    saved = []
    arguments = case.arguments(case.place(device))
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case.ours(**arguments)
    return saved


def run_python(source, **environment):
    """Runs `source` in a new interpreter. A variable that is set to None is removed."""
    return run_interpreter("-c", textwrap.dedent(source), **environment)


def run_interpreter(*arguments, **environment):
    merged = {name: value for name, value in (os.environ | environment).items() if value}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=merged, capture_output=True, text=True)


def run_two_ranks(worker, folder, *arguments):
    """Runs a module under torchrun, with `folder` as its first argument.

    The ranks meet through files and talk over loopback, so no port faces the network.
    """
    return run_interpreter(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/run"),
        *("-m", worker.__name__, str(folder), *arguments),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
    )
