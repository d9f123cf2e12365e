"""Trains the stock model and the patched one side by side, on the same batches."""

import itertools
import statistics
import time
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module

from examples.device import choose_device
from examples.finetune.kernels import observe, print_counts
from examples.finetune.task import Batch, Task, loss_of, moved, padding_share

LEARNING_RATE = 2e-5


class Trainer:
    def __init__(self, name: str, model: Module, device: torch.device, dropout: bool) -> None:
        self.name, self.device, self.dropout = name, device, dropout
        self.model = model.to(device)
        self.optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
        self.autocast = None
        if device.type == "cuda":
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            self.autocast = torch.bfloat16 if has_bf16 else torch.float16
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.autocast == torch.float16)
        self.losses: list[float] = []
        self.milliseconds: list[float] = []

    def find_gradients(self, batch: Batch) -> Tensor:
        self.optimiser.zero_grad()
        loss = loss_of(self.model.train(self.dropout), batch, self.autocast)
        self.scaler.scale(loss).backward()
        return loss

    def step(self, batch: Batch) -> None:
        start = self._clock()
        loss = self.find_gradients(batch)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.milliseconds.append(1e3 * (self._clock() - start))
        self.losses.append(loss.item())

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> float:
        return loss_of(self.model.eval(), batch, self.autocast).item()

    def _clock(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()


def show(label: str, cells: Iterable[str]) -> None:
    print(f"{label:30}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


def train(
    stock: Module, patched: Module, task: Task, steps: int, size: int | None, dropout: bool
) -> None:
    torch.manual_seed(0)
    device = choose_device()
    trainers = [
        Trainer("stock", stock, device, dropout),
        Trainer("patched", patched, device, dropout),
    ]
    size = min(size or (128 if device.type == "cuda" else 16), len(task.training))
    batches = [moved(batch, device) for batch in itertools.islice(task.batches(size), steps)]
    held_out = moved(task.tokenize(task.held_out), device)
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    precision = f"under {trainers[0].autocast} autocast" if trainers[0].autocast else "in float32"
    print(f"Training on {len(task.training)} pairs, {size} in a step, on {where}, {precision}.")

    # cuDNN and cuBLAS choose their kernels when they first meet a shape.
    shapes = {batch["input_ids"].shape: batch for batch in batches}
    print(f"Warming up on each of {len(shapes)} shapes, with no update.\n", flush=True)
    for batch, trainer in itertools.product(shapes.values(), trainers):
        trainer.find_gradients(batch)

    show("", (trainer.name for trainer in trainers))
    show("held-out loss before", (f"{trainer.evaluate(held_out):.4f}" for trainer in trainers))
    show("     step  width  padding", [f"{'loss':>10}{'ms':>10}"] * 2)
    for step, batch in enumerate(batches, start=1):
        for trainer in trainers if step % 2 else reversed(trainers):  # Neither is always first.
            trainer.step(batch)
        label = f"{f'{step}/{steps}':>9}{batch['input_ids'].shape[1]:7}{padding_share(batch):9.0%}"
        show(label, (f"{t.losses[-1]:10.4f}{t.milliseconds[-1]:10.1f}" for t in trainers))
    show("held-out loss after", (f"{trainer.evaluate(held_out):.4f}" for trainer in trainers))
    show("median step time, ms", (f"{statistics.median(t.milliseconds):.1f}" for t in trainers))
    stock_time, patched_time = (sum(trainer.milliseconds) for trainer in trainers)
    print(f"\nOver all steps, the patched model was {stock_time / patched_time:.2f} times as fast.")

    # Last, because a profiler that has once run can slow a GPU's launches.
    for trainer in trainers:
        with observe() as counts:
            trainer.find_gradients(batches[-1])
        print(f"\nKernels of the {trainer.name} model, in one more pass over the last batch:")
        print_counts(counts)
