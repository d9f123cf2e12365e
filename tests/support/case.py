"""A case is one call of an op, with its inputs and a reference to judge it by."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch.utils._pytree import tree_leaves

import torch_ext
from tests.support import backends, layouts
from tests.support.data import normal
from tests.support.tolerance import assert_identical, assert_within_tolerance

DROPOUT_SEED = 1234


@dataclass(frozen=True)
class Case:
    """`ours` and `reference` take `inputs` by keyword and return a tensor or nested tuples.

    The operands of a case are its inputs and the gradients fed to backward, `grad_output0` and so
    on, which are random unless `inputs` gives them. Its results are `output0` and so on, and
    `grad_<name>` for each float input that is not a constant.
    """

    ours: Callable
    reference: Callable
    inputs: dict[str, torch.Tensor]  # On the CPU.
    dtype: torch.dtype  # The one that the tolerance rule speaks of.
    differentiable: bool = True
    constants: tuple[str, ...] = ()
    on_host: tuple[str, ...] = ()  # Inputs that are not moved to the device.
    writes: tuple[str, ...] = ()  # Inputs that the op is meant to modify.
    # device -> the dropout masks that DROPOUT_SEED gives there, as keywords of `reference`.
    recover_masks: Callable | None = None
    # For a result that BLAS sums, the number of terms in an element.
    sum_lengths: dict[str, int] = field(default_factory=dict)
    # (case, device) -> for each result that cancels to zero, the terms that cancel.
    cancelling: Callable | None = None

    def but(self, **fields):
        return replace(self, **fields)

    def with_inputs(self, **inputs):
        return replace(self, inputs=self.inputs | inputs)

    def check(self, device, layout=layouts.contiguous):
        """Runs the op forward and backward, judges every result, and returns them.

        `layout` is one function from `layouts`, or a dict of them by operand. The results are those
        of our kernels. If one of PyTorch's supports the call, the case is then judged there too.
        """
        with backends.choosing(pytorch=False) as supported:
            results = self._run_leaving_operands(device, layout)
        with torch_ext.use_kernels("own"):  # for the calls that recover dropout masks
            self.verify(results, device)
        if supported:
            self._check_in_pytorch(device, layout)
        return results

    def _check_in_pytorch(self, device, layout):
        """A CPU's library is held to the rule. On a GPU PyTorch's own result counts as right, so
        the translation to it is judged, and a real GPU shows that a fused kernel takes it."""
        is_cpu = device == "cpu"
        libraries = nullcontext([]) if is_cpu else backends.exact_libraries()
        with backends.choosing(pytorch=True) as sent, libraries as dropout_rates:
            results = self._run_leaving_operands(device, layout)
        if not sent:  # A compiled graph has kept its choice.
            return
        assert any(dropout_rates) == bool(self.recover_masks) or 1 in dropout_rates
        masks = self.recover_masks if 1 in dropout_rates else None
        with torch_ext.use_kernels("own"):
            self.but(recover_masks=masks, inputs=self.operands).verify(results, device)
        if device.startswith("cuda"):
            with backends.choosing(pytorch=True), backends.only_fused_kernels():
                assert _types(self._run_leaving_operands(device, layout)) == _types(results)

    def _run_leaving_operands(self, device, layout):
        operands = self.place(device, layout)
        results = self.run(operands)
        kept = [name for name in operands if name not in self.writes]
        assert_identical(_pick(operands, kept), _pick(self.operands, kept))
        return results

    def call(self, device):
        """Forward only, and nothing is judged."""
        return self.ours(**self._placed(self.inputs, device, layouts.contiguous))

    def place(self, device, layout=layouts.contiguous):
        """Fresh copies of the operands."""
        return self._placed(self.operands, device, layout)

    def run(self, operands):
        torch.manual_seed(DROPOUT_SEED)
        return on_cpu(self.step(operands))

    def step(self, operands):
        """Forward and backward, with no seeding and no transfer."""
        return self._evaluate(self.ours, operands)

    def verify(self, results, device, *, same_types=True):
        exact, plain = self.references(device)
        if same_types:
            assert _types(results) == _types(plain)
        terms = self.cancelling(self, device) if self.cancelling else None
        assert_within_tolerance(
            results, exact, plain, self.dtype, sum_lengths=self.sum_lengths, cancelling=terms
        )

    def references(self, device):
        """The reference's results in float64, and in the operands' own types."""
        masks = self.recover_masks(device) if self.recover_masks else {}
        reference = partial(self.reference, **masks)

        def results_in(dtype):
            return on_cpu(self._evaluate(reference, cast(self.operands, dtype)))

        plain = results_in(None)
        overflowed = [name for name in plain if not plain[name].isfinite().all()]
        if overflowed:
            single = results_in(torch.float32)
            plain |= {name: single[name].to(plain[name].dtype) for name in overflowed}
        return results_in(torch.float64), plain

    @cached_property
    def operands(self):
        if not self.differentiable:
            return self.inputs
        outputs = tree_leaves(self.reference(**self.arguments(self.inputs)))
        gradients = {
            f"grad_output{index}": normal(*output.shape, dtype=output.dtype)
            for index, output in enumerate(outputs)
            if output.requires_grad
        }
        return self.inputs | gradients | self.inputs

    @property
    def variables(self):
        """The names of the inputs that get a gradient."""
        floats = [name for name, tensor in self.inputs.items() if tensor.is_floating_point()]
        wanted = [name for name in floats if name not in self.constants]
        return [name for name in wanted if self.differentiable and not is_gradient(name)]

    def arguments(self, operands):
        """The keywords of the forward call, with the variables as fresh leaves."""
        variables = self.variables
        return {
            name: tensor.detach().requires_grad_(name in variables)
            for name, tensor in operands.items()
            if not is_gradient(name)
        }

    def _evaluate(self, function, operands):
        arguments = self.arguments(operands)
        outputs = tree_leaves(function(**arguments))
        results = {f"output{index}": output for index, output in enumerate(outputs)}
        if self.differentiable:
            fed = [name for name in results if f"grad_{name}" in operands]
            gradients = torch.autograd.grad(
                [results[name] for name in fed],
                [arguments[name] for name in self.variables],
                [operands[f"grad_{name}"] for name in fed],
                # An empty loop in a reference never uses its weights. Our ops have no such excuse.
                materialize_grads=function is not self.ours,
            )
            results |= zip((f"grad_{name}" for name in self.variables), gradients, strict=True)
        return results

    def _placed(self, tensors, device, layout):
        chosen = layout if isinstance(layout, dict) else dict.fromkeys(tensors, layout)
        return {
            name: chosen.get(name, layouts.contiguous)(
                tensor.to("cpu" if name in self.on_host else device, copy=True)
            )
            for name, tensor in tensors.items()
        }


def is_gradient(operand_name):
    return operand_name.startswith("grad_output")


def on_cpu(tensors):
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def cast(tensors, dtype):
    """Casts the floats among `tensors`, unless `dtype` is None. 8-bit codes stay codes."""
    return {
        name: tensor.to(dtype) if tensor.is_floating_point() and tensor.itemsize > 1 else tensor
        for name, tensor in tensors.items()
    }


def through_autograd(step):
    """Makes a forward and backward pair from `raw` differentiable, so that it can be a case.

    `step(**inputs)` returns the outputs, and a function from their gradients to a dict of the
    inputs' gradients.
    """

    class Explicit(torch.autograd.Function):
        @staticmethod
        def forward(ctx, names, *tensors):
            ctx.set_materialize_grads(False)
            ctx.names = names
            outputs, ctx.explicit_backward = step(**dict(zip(names, tensors, strict=True)))
            return tuple(output.detach() for output in outputs)

        @staticmethod
        def backward(ctx, *grad_outputs):
            gradients = ctx.explicit_backward(*grad_outputs)
            return None, *(gradients.get(name) for name in ctx.names)

    return lambda **inputs: Explicit.apply(list(inputs), *inputs.values())


def _pick(tensors, names):
    return {name: tensors[name] for name in names}


def _types(tensors):
    return {name: tensor.dtype for name, tensor in tensors.items()}
