"""Measures one case: checks each contender's results, and then times them all in turns."""

import dataclasses
import functools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import torch_ext
from benchmarks import machine, timing
from benchmarks.cases import Case, without_dropout
from benchmarks.results import ONE_THREAD, OURS, PRODUCT
from benchmarks.timing import Clock, Run
from benchmarks.workload import Call, Data, Workload

Results = list[Tensor | None]

# Relative errors against eager PyTorch in fp32. They catch a wrong benchmark; the suite has the
# tight bounds.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
BOTH_PASSES = "forward + backward"
FEWEST_ROUNDS, MOST_ROUNDS = 7, 1000
FEWEST_LONG_ROUNDS, LONG_SECONDS = 3, 10  # fewer rounds do, once they have taken this long in all
CALLS_IN_A_HOST_SAMPLE = 20
HOST_BOUND_SECONDS = 1e-3  # under this, a GPU's time is also taken without the host's share


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    peers: str = "all"
    seconds: float = 1.0  # of timing, for each pass of a case
    tiny: bool = False


def measure(case: Case, settings: Settings) -> dict[str, Any]:
    """A row of the results. Raises if ours fails; a peer that does is left out, with the reason."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # or the shapes would pass its limit on recompiling
    left_out = check(case, settings)
    workload = case.build()
    calls = {
        name: call
        for name, call in contenders(workload, case, settings).items()
        if name not in left_out
    }
    passes = (
        {} if workload.counts_activations else {"forward" if workload.leaves else "call": calls}
    )
    if workload.leaves:
        backward = backward_of(workload, case.data)
        passes[BOTH_PASSES] = {
            name: functools.partial(backward, call) for name, call in calls.items()
        }

    if case.kind == "threads":
        name, runs = passes.popitem()
        product, _ = machine.square_product(case.data, settings.tiny)
        passes = {name: runs | on_all_threads_and_one(PRODUCT, product)}

    # A first call compiles, and shows whether a peer takes these arguments.
    for name, run in [*passes.values()][-1].copy().items():
        if reason := refusal(name, run):
            left_out[name] = reason
            for runs in passes.values():
                del runs[name]
    timed = {
        name: time_pass(runs, case, settings)
        | floor(workload, int(name == BOTH_PASSES), case.data, settings.tiny)
        for name, runs in passes.items()
    }
    if workload.counts_activations:
        for name, figures in timed[BOTH_PASSES]["contenders"].items():
            figures["activation_bytes"] = as_contender(name, timing.activation_bytes, calls[name])
    return {"passes": timed, "left_out": left_out}


def contenders(workload: Workload, case: Case, settings: Settings) -> dict[str, Call]:
    if case.kind == "threads":
        return on_all_threads_and_one("own", workload.ours)
    if settings.peers == "none":
        return {"own": workload.ours}

    def is_wanted(name: str) -> bool:
        if settings.peers == "eager" or case.kind in ("10x", "host"):
            return name == "eager"
        if case.kind == "memory":
            return name in ("eager", "nn.MultiheadAttention")
        return settings.peers == "all" or "compiled" not in name

    peers = {name: call for name, call in workload.peers.items() if is_wanted(name)}
    return dict.fromkeys(OURS, workload.ours) | peers


def on_all_threads_and_one(name: str, call: Call) -> dict[str, Call]:
    return dict.fromkeys((name, name + ONE_THREAD), call)


def as_contender(name: str, action: Callable[..., Any], *arguments: object) -> Any:
    threads = torch.get_num_threads()
    if name.endswith(ONE_THREAD):
        torch.set_num_threads(1)
    try:
        with torch_ext.use_kernels("own" if name.startswith("own") else "auto"):
            return action(*arguments)
    finally:
        if name.endswith(ONE_THREAD):
            torch.set_num_threads(threads)


def refusal(name: str, run: Run) -> str | None:
    try:
        as_contender(name, run)
    except Exception as error:
        if name in OURS:
            raise
        return summarise(error)
    return None


def summarise(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def backward_of(workload: Workload, data: Data) -> Callable[[Call], Results]:
    """A function that runs a call and its backward pass, always from the same gradients."""

    @functools.cache
    def incoming(index: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        torch.manual_seed(1 + index)
        return data.randn(*shape).to(dtype)

    def run(call: Call) -> Results:
        result = call()
        outs = [result] if isinstance(result, Tensor) else list(result)
        if not workload.leaves:
            return [*outs]
        fed = [incoming(index, out.shape, out.dtype) for index, out in enumerate(outs)]
        grads = torch.autograd.grad(outs, workload.leaves, fed, allow_unused=True)
        return [*(out.detach() for out in outs), *grads]

    return run


def check(case: Case, settings: Settings) -> dict[str, str]:
    """Compares all results, without dropout. Returns the reasons why some peers are unfit."""
    exact = dataclasses.replace(case, shape=without_dropout(case.shape))
    wide = dataclasses.replace(exact, data=Data(case.data.device, torch.float32))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        reference = wide.build()
        expected = backward_of(reference, wide.data)(reference.peers["eager"])
        del reference
        workload = exact.build()
        run = backward_of(workload, case.data)
        tolerance = TOLERANCES[case.data.dtype] + workload.tolerance

        def compare(name: str, call: Call) -> None:
            workload.reset()
            errors = list(relative_errors(run(call), expected, needs_all=name in OURS))
            if not all(error <= tolerance for error in errors):
                shown = ", ".join(f"{error:.2g}" for error in errors)
                raise WrongResult(f"{name} has relative errors {shown}; {tolerance:g} is allowed")

        reasons = {
            name: refusal(name, functools.partial(compare, name, call))
            for name, call in contenders(workload, case, settings).items()
            if "compiled" not in name or exact == case  # which saves compiling a second time
        }
    return {name: reason for name, reason in reasons.items() if reason}


def relative_errors(results: Results, expected: Results, needs_all: bool) -> Iterator[float]:
    for result, exact in zip(results, expected, strict=True):
        if exact is None or (result is None and not needs_all):
            continue
        if result is None or result.shape != exact.shape:
            yield torch.inf
        else:
            yield ((result.float() - exact).norm() / exact.float().norm()).item()


def time_pass(runs: dict[str, Run], case: Case, settings: Settings) -> dict[str, Any]:
    device = case.data.device
    clock = timing.clock_for(device)
    if case.kind == "host":
        clock = functools.partial(timing.wall_seconds, calls=CALLS_IN_A_HOST_SAMPLE)
    # These calls are also the warm-up.
    peaks = {name: as_contender(name, timing.peak_bytes, run, device) for name, run in runs.items()}
    figures = {
        name: summary(samples) | {"peak_bytes": peaks[name]}
        for name, samples in take_turns(runs, clock, settings).items()
    }
    if clock is timing.gpu_seconds and figures["own"]["seconds"] < HOST_BOUND_SECONDS:
        for name, samples in take_turns(runs, timing.device_seconds, settings).items():
            figures[name]["device_seconds"] = statistics.median(samples)
    return {"contenders": figures}


def take_turns(runs: dict[str, Run], clock: Clock, settings: Settings) -> dict[str, list[float]]:
    """Each round has a new order, so that drift and what is left in cache touch all alike."""
    names, order = list(runs), random.Random(0)
    samples: dict[str, list[float]] = {name: [] for name in names}
    start = time.monotonic()
    for turn in range(2 if settings.tiny else MOST_ROUNDS):
        elapsed = time.monotonic() - start
        fewest = FEWEST_LONG_ROUNDS if elapsed > LONG_SECONDS else FEWEST_ROUNDS
        if turn >= fewest and elapsed > settings.seconds:
            break
        order.shuffle(names)
        for name in names:
            samples[name].append(as_contender(name, clock, runs[name]))
    return samples


def summary(samples: Sequence[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return {"seconds": median, "spread": (high - low) / median, "samples": len(samples)}


def floor(workload: Workload, index: int, data: Data, tiny: bool) -> dict[str, Any]:
    """A pass's least work, of the sort that takes longer at this machine's best rate."""
    bounds = []
    if workload.bytes:
        bounds.append((workload.bytes[index], machine.copy_rate(data.device, tiny), "B"))
    if workload.flops:
        bounds.append((workload.flops[index], machine.matrix_rate(data, tiny), "FLOP"))
    if not bounds:
        return {}
    work, ceiling, unit = max(bounds, key=lambda bound: bound[0] / bound[1])
    return {"work": work, "ceiling": ceiling, "unit": unit}
