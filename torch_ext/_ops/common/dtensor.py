"""Runs an op on the local parts of DTensors, by its sharding rule. It is imported on first use."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_ext._ops.common.formula import map_tensors, tensors_in
from torch_ext._ops.common.sharding import Axes, Sharding

Placements = tuple[Placement, ...]
_SEED_STEP = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio


def run_on_shards(op: Callable[..., Any], arguments: dict[str, Any], sharding: Sharding) -> Any:
    """Plain tensors among the arguments count as replicated."""
    dtensors = [t for t in tensors_in(arguments.values()) if isinstance(t, DTensor)]
    mesh = dtensors[0].device_mesh
    for tensor in dtensors:
        if tensor.device_mesh != mesh:
            raise ValueError(
                f"torch_ext: the DTensors of a call must have one mesh, but have {mesh} and "
                f"{tensor.device_mesh}"
            )
    split = _Split(mesh, [(arguments[n], axes) for n, axes in sharding.inputs.items()])

    def local(name: str) -> Any:
        if name == sharding.seeds:
            return map_tensors(split.local_seeds, arguments[name])
        return map_tensors(lambda t: split.part(t, sharding.inputs.get(name, ())), arguments[name])

    results = op(*[local(name) for name in arguments])
    if isinstance(results, Tensor):
        return split.whole(results, sharding.outputs[0])
    pairs = zip(results, sharding.outputs, strict=True)
    return tuple([split.whole(result, axes) for result, axes in pairs])


class _Split:
    """Which axis of a call's work each dimension of the mesh divides, if any."""

    def __init__(self, mesh: DeviceMesh, operands: list[tuple[Tensor | None, Axes]]) -> None:
        self.mesh = mesh
        present = [(tensor, axes) for tensor, axes in operands if tensor is not None]
        self.sizes: dict[int, list[int]] = {}  # Each axis's, in every operand that has it.
        for tensor, axes in present:
            for size, axis in zip(tensor.shape, axes, strict=False):
                if axis is not None:
                    self.sizes[axis] = [*self.sizes.get(axis, []), size]
        self.axes: list[int | None] = []
        for mesh_dim in range(mesh.ndim):
            self.axes.append(self._choose(mesh_dim, present))

    def _choose(self, mesh_dim: int, operands: list[tuple[Tensor, Axes]]) -> int | None:
        """The first axis along which an operand is sharded already, and all can be."""
        for tensor, axes in operands:
            placement = tensor.placements[mesh_dim] if isinstance(tensor, DTensor) else None
            if type(placement) is not Shard or placement.dim >= len(axes):
                continue
            if (axis := axes[placement.dim]) is None:
                continue
            first, *others = self.sizes[axis]
            unlike = [size for size in others if size != 1 and size != first]
            # With grouped heads, each rank's query heads must meet their own key heads.
            parts = self._parts(axis) * self.mesh.size(mesh_dim)
            if first != 1 and all(size % parts == first % parts == 0 for size in unlike):
                return axis
        return None

    def _parts(self, axis: int) -> int:
        return math.prod([self.mesh.size(i) for i, each in enumerate(self.axes) if each == axis])

    def _placements(self, axes: Axes, otherwise: Placement) -> Placements:
        """`otherwise` is for the mesh's dimensions that divide an axis outside `axes`."""
        dims = {axis: dim for dim, axis in enumerate(axes)}
        return tuple(
            [
                Replicate() if axis is None else Shard(dims[axis]) if axis in dims else otherwise
                for axis in self.axes
            ]
        )

    def part(self, tensor: Tensor, axes: Axes) -> Tensor:
        """What this rank needs of an argument."""
        axes = [None if size == 1 else a for size, a in zip(tensor.shape, axes, strict=False)]
        values, gradients = self._placements(axes, Replicate()), self._placements(axes, Partial())
        if not isinstance(tensor, DTensor):
            everywhere = (Replicate(),) * self.mesh.ndim
            if values == everywhere and not tensor.requires_grad:
                return tensor
            layout = _Layout(self.mesh, everywhere, everywhere)
            tensor = _from_local(tensor, layout, tuple(tensor.shape), everywhere)
        return _to_local(tensor, _Layout(self.mesh, values, gradients))

    def whole(self, local: Tensor, axes: Axes) -> Tensor:
        """The DTensor of which `local` is this rank's part."""
        shape = list(local.shape)
        for dim, axis in enumerate(axes):
            if axis is not None:
                shape[dim] = self.sizes[axis][0]
        values, gradients = self._placements(axes, Partial()), self._placements(axes, Replicate())
        return _from_local(local, _Layout(self.mesh, values, gradients), tuple(shape), values)

    def local_seeds(self, seeds: Tensor) -> Tensor:
        """Replicas get the same seeds and shards other ones, however the ranks were seeded."""
        shard, is_first_replica = 0, True
        for mesh_dim, axis in enumerate(self.axes):
            rank = self.mesh.get_local_rank(mesh_dim)
            if axis is None:
                is_first_replica = is_first_replica and rank == 0
            else:
                shard = shard * self.mesh.size(mesh_dim) + rank
        if None in self.axes:
            terms = [Partial() if axis is None else Replicate() for axis in self.axes]
            seeds = DTensor.from_local(seeds * is_first_replica, self.mesh, terms).full_tensor()
        return seeds ^ (shard * _SEED_STEP % 2**63)


class _Layout(NamedTuple):
    """What a local tensor is of the whole, and what its gradient is of the whole gradient."""

    mesh: DeviceMesh
    values: Placements
    gradients: Placements

    def of_gradient(self) -> "_Layout":
        return _Layout(self.mesh, self.gradients, self.values)


def _to_local(tensor: DTensor, layout: _Layout) -> Tensor:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        local: Tensor = _ToLocal.apply(tensor, layout)  # type: ignore[no-untyped-call]
        return local
    if tensor.placements != layout.values:
        tensor = tensor.redistribute(layout.mesh, layout.values)
    return tensor.to_local(grad_placements=layout.gradients)


def _from_local(
    local: Tensor, layout: _Layout, shape: tuple[int, ...], placements: Placements
) -> DTensor:
    """A DTensor of that shape, which is then brought to `placements`."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        whole: DTensor = _FromLocal.apply(local, layout, shape, placements)  # type: ignore[no-untyped-call]
        return whole
    parts = [1] * len(shape)
    for mesh_dim, placement in enumerate(layout.values):
        if isinstance(placement, Shard):
            parts[placement.dim] *= layout.mesh.size(mesh_dim)
    if all(size % count == 0 for size, count in zip(shape, parts, strict=True)):
        result = DTensor.from_local(local, layout.mesh, layout.values)
    else:  # DTensor cannot infer the shape and strides from an uneven shard.
        strides = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
        result = DTensor.from_local(
            local.contiguous(), layout.mesh, layout.values, shape=torch.Size(shape), stride=strides
        )
    return result if placements == layout.values else result.redistribute(layout.mesh, placements)


# Each of these two is the other's backward pass. DTensor's own conversions have backward passes
# without a graph, through which a second derivative would silently be lost.
class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, layout: _Layout) -> Tensor:
        ctx.layout, ctx.shape = layout, tuple(tensor.shape)
        # As in DTensor's own ops, a gradient is moved only to undo a move of its tensor.
        triples = zip(tensor.placements, layout.values, layout.gradients, strict=True)
        ctx.grad_placements = tuple(
            gradient if given == value else Replicate() if given.is_partial() else given
            for given, value, gradient in triples
        )
        local = _to_local(tensor, layout)
        return local.view_as(local)  # Or autograd would write its history on the DTensor's own.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _from_local(grad, ctx.layout.of_gradient(), ctx.shape, ctx.grad_placements), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, local: Tensor, layout: _Layout, shape: tuple[int, ...], placements: Placements
    ) -> Tensor:
        ctx.layout = layout
        return _from_local(local.detach(), layout, shape, placements)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[Tensor, None, None, None]:
        return _to_local(grad, ctx.layout.of_gradient()), None, None, None
