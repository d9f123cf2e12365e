"""What an op's file gives to be measured, and the pieces that those files share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Data:
    """Makes random tensors, which for one seed differ between types only by rounding."""

    device: torch.device
    dtype: torch.dtype

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def leaf(self, *shape: int) -> Tensor:
        return self.randn(*shape).requires_grad_()

    def module(self, kind: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return kind(*arguments, **options, device=self.device).to(self.dtype)

    def lengths(self, batch: int, longest: int, fill: float) -> Tensor:
        """Spread evenly about `fill * longest`, up to `longest`, and shuffled."""
        shortest = max(1.0, (2 * fill - 1) * longest)
        lengths = torch.linspace(longest, shortest, batch).round().long()
        return lengths[torch.randperm(batch)].to(self.device)

    def padding(self, batch: int, longest: int, fill: float) -> Tensor:
        """`[batch, longest]`, and True past each of such lengths."""
        positions = torch.arange(longest, device=self.device)
        return positions >= self.lengths(batch, longest, fill)[:, None]


@dataclass
class Workload:
    """One shape of one op. Every call gives the same results."""

    ours: Call
    # "eager" is the reference. Those that need torch.compile have "compiled" in their name.
    peers: dict[str, Call]
    # With these, backward is timed too. A call may leave out those that are another's.
    leaves: Sequence[Tensor] = ()
    # The least work of the forward pass, and of both passes.
    bytes: Sequence[float] = ()
    flops: Sequence[float] = ()
    # Clears what the calls add into.
    reset: Callable[[], object] = lambda: None
    # The relative error to allow where the results are coarser than the inputs.
    tolerance: float = 0.0
    # Whether to count what forward saves for backward, in place of timing forward alone.
    counts_activations: bool = False


@dataclass
class Benchmark:
    """Shapes are named tuples. The first field counts the work, and one named `p` is dropout."""

    build: Callable[[Any, Data], Workload]
    cuda: Sequence[Any]  # the first of these, and of `cpu`, is also run at ten times its size
    cpu: Sequence[Any]
    tiny: Sequence[Any]  # one of each sort; the first also shows the host's cost of a call
    memory: Sequence[Any] = ()  # two, of which the second is ten times as long
    gpu_dtypes: Sequence[torch.dtype] = (torch.bfloat16,)
    cuda_float32: Sequence[Any] = ()  # shapes for a GPU in fp32, which show the default's choice
    is_whole_step: bool = False  # then only the usual shapes are run


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile, put off until the first call, since even loading it takes seconds."""
    load = functools.cache(lambda: torch.compile(function, dynamic=False))
    return lambda *arguments: load()(*arguments)


def eager_and_compiled(function: Callable[..., Any], *arguments: object) -> dict[str, Call]:
    return {
        "eager": functools.partial(function, *arguments),
        "compiled": functools.partial(compiled(function), *arguments),
    }


def liger() -> Any:
    from liger_kernel.transformers import functional

    return functional
