"""`use_kernels` among threads, under checkpointing and under torch.compile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.data import normal
from torch_ext import nn, use_kernels
from torch_ext._kernels import current_mode


@pytest.mark.parametrize("second_mode", ["auto", "own"])
def test_overlapping_blocks_of_two_threads_each_hold_and_then_end(second_mode):
    default = current_mode()
    blocks = use_kernels("auto"), use_kernels(second_mode)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:

        def modes():
            return [thread.submit(current_mode).result() for thread in (first, second)]

        first.submit(blocks[0].__enter__).result()
        assert modes() == ["auto", "auto"]
        second.submit(blocks[1].__enter__).result()
        assert modes() == ["auto", second_mode]
        first.submit(blocks[0].__exit__, None, None, None).result()
        assert modes() == [second_mode, second_mode]
        second.submit(blocks[1].__exit__, None, None, None).result()
        assert modes() == [default, default]
    assert current_mode() == default


@pytest.mark.parametrize("mode", ["auto", "own"])
def test_checkpointing_chooses_the_same_on_autograds_thread(accelerator, mode):
    layer, modes = nn.LSTM(4, 4, device=accelerator), []

    def run(x):
        modes.append(current_mode())
        return layer(x)[0]

    with use_kernels(mode):
        checkpoint(run, normal(3, 2, 4).to(accelerator), use_reentrant=False).sum().backward()
    assert modes == [mode, mode]


def test_a_compiled_function_follows_the_mode_and_may_set_it():
    @torch.compile(backend="eager", fullgraph=True)
    def modes(x):
        before = current_mode()
        with use_kernels("auto"):
            inside = current_mode()
        return x + 1, (before, inside, current_mode())

    for mode in ("own", "auto", "own"):
        with use_kernels(mode):
            assert modes(normal(2))[1] == (mode, "auto", mode)
            assert current_mode() == mode
