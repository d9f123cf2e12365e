"""One fp16 step of the patched model on simulated GPUs, against the stock model's in fp32."""

import copy
import sys
from collections import Counter

import torch
from torch import Tensor
from torch.nn import Module

from examples.finetune.kernels import print_counts
from examples.finetune.task import Batch, Task, loss_of, moved, padding_share
from tests import simulator

# The instruction with which each must multiply.
GPUS = {"h100": "wgmma.mma_async", "a100": "mma.sync"}
TOLERANCE = 0.02
LOSS_SCALE = 1024  # Without it, small gradients underflow in fp16.

Gradients = dict[str, Tensor]


def step(model: Module, batch: Batch, autocast: torch.dtype | None) -> tuple[float, Gradients]:
    """With dropout off, since the two models would draw different masks."""
    loss = loss_of(model.eval(), batch, autocast)
    (loss * LOSS_SCALE).backward()
    used = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return loss.item(), {name: gradient.cpu() for name, gradient in used.items()}


def reference_step(model: Module, batch: Batch) -> tuple[float, Gradients, dict[str, float]]:
    """Also gives the norm that each gradient's error is relative to, which is usually its own.

    Softmax ignores a key bias, so that bias's gradient is a sum over tokens that cancels to zero.
    Such a gradient takes the norm of its terms.
    """
    terms: dict[str, float] = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_full_backward_hook(
                lambda _, __, dy, name=name: terms.update({f"{name}.bias": dy[0].norm().item()})
            )
    loss, gradients = step(model, batch, None)
    norms = {name: gradient.norm().item() for name, gradient in gradients.items()}
    cancelled = {name: terms[name] for name in norms if norms[name] < 1e-4 * terms.get(name, 0)}
    return loss, gradients, norms | cancelled


def check_gradients(stock: Module, patched: Module, task: Task, size: int | None) -> None:
    """Exits with an error unless the tensor cores ran and every gradient is within tolerance."""
    batch = next(task.batches(size or 8))
    sequences, width = batch["input_ids"].shape
    print(
        f"One step on {sequences} sequences of width {width}, {padding_share(batch):.0%} padding."
    )
    loss, expected, norms = reference_step(stock, batch)
    print(f"\nstock, float32, on the CPU: loss {loss:.4f}", flush=True)

    failures = []
    for gpu, instruction in GPUS.items():
        with simulator.using(gpu), simulator.record() as run:
            model = copy.deepcopy(patched).to("sim")
            loss, found = step(model, moved(batch, "sim"), torch.float16)
        print(f"\npatched, float16 autocast, on the simulated {gpu.upper()}: loss {loss:.4f}")
        print_counts(Counter(run.kernels))
        products = sum(
            n for opcode, n in run.instructions.items() if opcode.startswith(instruction)
        )
        print(f"They executed {products:,} {instruction} instructions.")
        if products == 0:
            failures.append(f"{gpu}: no kernel multiplied with {instruction}")

        distances = {name: (found.get(name, 0) - expected[name]).norm() for name in expected}
        errors = {n: (d / norms[n]).nan_to_num(torch.inf).item() for n, d in distances.items() if d}
        worst = max(errors, key=errors.__getitem__)
        print(f"The largest error of {len(expected)} gradients is {errors[worst]:.2%}, in {worst}.")
        failures += [f"{gpu}: {n} is off by {e:.2%}" for n, e in errors.items() if e > TOLERANCE]
    if failures:
        sys.exit("\n".join(["\nThe check failed:", *failures]))
    print(f"\nEvery gradient is within {TOLERANCE:.0%} of the stock model's.")
