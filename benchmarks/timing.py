"""Clocks and memory gauges, for either device."""

import functools
import itertools
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

Run = Callable[[], object]
Clock = Callable[[Run], float]

CALLS_IN_A_ROW = 3
HEAD_START_CYCLES = 4_000_000  # about 2 ms


def wall_seconds(run: Run, calls: int = 1) -> float:
    """The mean of `calls` in a row, with whatever they leave for a GPU to finish."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    size = 4 * torch.cuda.get_device_properties().L2_cache_size
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def _between_events(run: Run) -> Callable[[], float]:
    """Queues one call, with nothing of its data in L2. The result waits for its seconds."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    _larger_than_l2().zero_()
    start.record()
    run()
    end.record()
    return lambda: end.synchronize() or start.elapsed_time(end) / 1e3


def gpu_seconds(run: Run) -> float:
    """The last of some calls in a row. As in training, the host runs ahead if it is the faster."""
    return [_between_events(run) for _ in range(CALLS_IN_A_ROW)][-1]()


def device_seconds(run: Run) -> float:
    """One call without the host's share: it is queued while the GPU is kept busy."""
    torch.cuda._sleep(HEAD_START_CYCLES)
    return _between_events(run)()


def clock_for(device: torch.device) -> Clock:
    return gpu_seconds if device.type == "cuda" else wall_seconds


def peak_bytes(run: Run, device: torch.device) -> int:
    """The most that one call holds from PyTorch's allocator at a time, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace:
        run()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0))


def activation_bytes(run: Run) -> int:
    """What `run` saves for backward, apart from parameters and autocast's copies of them."""
    storages = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        base = tensor if tensor._base is None else tensor._base
        source = base.grad_fn
        is_cast = source is not None and source.name() == "ToCopyBackward0"
        origin = getattr(source.next_functions[0][0], "variable", None) if is_cast else base
        if not isinstance(origin, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in storages.values())
