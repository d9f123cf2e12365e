"""Spells a benchmark out into the cases that are measured."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.ops import BENCHMARKS
from benchmarks.workload import Data, Workload

KINDS = ("usual", "10x", "memory", "threads", "host")
CPU_DTYPES = (torch.float32, torch.bfloat16)


@dataclass(frozen=True)
class Case:
    op: str
    kind: str
    shape: Any
    data: Data
    base: Any = None  # the shape of which this one is ten times

    def build(self) -> Workload:
        torch.manual_seed(0)
        return BENCHMARKS[self.op].build(self.shape, self.data)

    def identity(self) -> dict[str, str | None]:
        return {
            "op": self.op,
            "kind": self.kind,
            "shape": label(self.shape),
            "dtype": dtype_name(self.data.dtype),
            "base": self.base and label(self.base),
        }


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def label(shape: Any) -> str:
    fields = shape._asdict().items()
    return " ".join(name if value is True else f"{name}={value}" for name, value in fields if value)


def without_dropout(shape: Any) -> Any:
    return shape._replace(p=0.0) if "p" in shape._fields else shape


def cases_of(
    op: str, device: torch.device, dtypes: list[torch.dtype] | None, tiny: bool
) -> Iterator[Case]:
    """Every type for the usual kind, and the first type for the others."""
    benchmark = BENCHMARKS[op]
    is_on_gpu = device.type == "cuda"
    also_float32 = is_on_gpu and not tiny and not dtypes
    dtypes = dtypes or list(benchmark.gpu_dtypes if is_on_gpu else CPU_DTYPES)
    shapes = benchmark.tiny if tiny else getattr(benchmark, device.type)
    usual = [(shape, dtype) for dtype in dtypes for shape in shapes]
    usual += [(shape, torch.float32) for shape in benchmark.cuda_float32 if also_float32]
    yield from (Case(op, "usual", shape, Data(device, dtype)) for shape, dtype in usual)
    if benchmark.is_whole_step:
        return
    data, first = Data(device, dtypes[0]), shapes[0]
    yield Case(op, "10x", type(first)(10 * first[0], *first[1:]), data, base=first)
    yield Case(op, "host", without_dropout(benchmark.tiny[0]), data)
    if device.type == "cpu":
        yield from (Case(op, "threads", shape, data) for shape in shapes)
    if benchmark.memory:
        short, long = benchmark.tiny[:2] if tiny else benchmark.memory
        yield from (Case(op, "memory", short, data), Case(op, "memory", long, data, base=short))
