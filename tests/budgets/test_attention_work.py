"""Attention's work must follow the sequences and the window. These budgets compare two calls."""

import re

import pytest
import torch
from torch.profiler import profile

from tests.budgets.rows import randn
from tests.cases.varlen import offsets_of
from torch_ext import functional

each_gpu = pytest.mark.parametrize("gpu_name", ["a100", "h100"])
MATRIX = r"mma\.sync|wgmma\.mma_async"


def count(simulator, gpu_name, attend, *shapes):
    """The instructions of the main kernels, by pass and pattern, over a call for each shape."""
    with simulator.using(gpu_name):
        inputs = [[randn(*shape).requires_grad_() for _ in range(3)] for shape in shapes]
        with simulator.record() as run:
            for qkv in inputs:
                out = attend(*qkv)
                torch.autograd.grad(out, qkv, out)

    def total(name, pattern):
        launches = (launch for launch in run.launches if f"attention_{name}_" in launch.name)
        counts = (item for launch in launches for item in launch.instructions.items())
        return sum(number for opcode, number in counts if re.match(pattern, opcode))

    return total


@each_gpu
@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_sequences_cost_what_they_cost_apart(simulator, hold, gpu_name, is_causal):
    lengths = [1, 300, 0, 17, 128, 65, 3]
    offsets, window = offsets_of(lengths), (-1, 0 if is_causal else -1)

    def together(*qkv):
        return functional.varlen_attn(*qkv, offsets, offsets, 4096, 4096, window_size=window)

    def alone(*qkv):
        return functional.scaled_dot_product_attention(*qkv, is_causal=is_causal)

    packed = count(simulator, gpu_name, together, (sum(lengths), 1, 64))
    apart = count(simulator, gpu_name, alone, *((1, 1, n, 64) for n in lengths if n))
    hold(
        {
            name: (packed(name, MATRIX) / apart(name, MATRIX), 1.1)
            for name in ("forward", "backward")
        },
        "Each sequence has the tiles that it would have alone, whatever the maximum.",
    )


def within_window(*qkv):
    return functional.scaled_dot_product_attention(*qkv, window_size=(64, 64))


@each_gpu
def test_a_windows_work_follows_the_window_on_tensor_cores(simulator, hold, gpu_name):
    windowed = count(simulator, gpu_name, within_window, (1, 1, 2048, 64))
    square = count(simulator, gpu_name, functional.scaled_dot_product_attention, (1, 1, 256, 64))
    keys = {
        name: windowed(name, MATRIX) / square(name, MATRIX) * 256**2 / 2048
        for name in ("forward", "backward")
    }
    hold(
        {
            "keys for a query, forward": (keys["forward"], 384 if gpu_name == "h100" else 256),
            "keys for a query, backward": (keys["backward"], 256),
        },
        "A tile of 128 rows reaches 256 of the other side: four tiles of 64, or three of 128.",
    )


@pytest.mark.parametrize("length", [512, 2048])
def test_a_windows_work_follows_the_window_on_the_cpu(hold, length):
    qkv = torch.randn(3, 1, 4, length, 8).requires_grad_()
    with profile(record_shapes=True, acc_events=True) as run:
        within_window(*qkv).sum().backward()
    products = [event for event in run.events() if event.name in ("aten::bmm", "aten::baddbmm_")]
    shapes = ([*event.input_shapes[event.name != "aten::bmm" :]][:2] for event in products)
    multiplications = sum(torch.Size(a).numel() * b[2] for a, b in shapes)
    assert products
    hold(
        {"keys for a query": (multiplications / (7 * qkv[0].numel()), 192)},
        "The two passes have seven products, and a block of 64 queries reaches 192 keys.",
    )
