"""Runs a table of checks in two real processes, in one launch of the pair."""

import os
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from tests.support.observe import run_two_ranks

RANKS = 2


def run_checks(checks, folder, kind):
    """A worker's main function. Each check takes the device mesh."""
    rank = int(os.environ["RANK"])
    if kind == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if kind == "cuda" else "gloo"
    distributed.init_process_group(
        backend, f"file://{folder}/ranks", rank=rank, world_size=RANKS, timeout=timedelta(minutes=2)
    )
    mesh = init_device_mesh(kind, (RANKS,))
    failures = dict.fromkeys(checks)
    for name, check in checks.items():
        torch.manual_seed(0)
        try:
            check(mesh)
        except Exception:
            failures[name] = traceback.format_exc()
    torch.save(failures, Path(folder, f"{rank}.pt"))
    distributed.destroy_process_group()


def skip_without_two(device):
    if device == "sim":
        pytest.skip("the simulator has no collectives")
    if device == "cuda" and torch.cuda.device_count() < RANKS:
        pytest.skip("needs two GPUs")


def assert_checks_pass(worker, device, folder):
    """`worker` is a module that has `CHECKS`, and gives them to `run_checks`."""
    skip_without_two(device)
    run = run_two_ranks(worker, folder, device)
    assert run.returncode == 0, run.stderr
    for rank in range(RANKS):
        failures = torch.load(folder / f"{rank}.pt")
        assert list(failures) == list(worker.CHECKS)
        report = [f"{name}: {failure}" for name, failure in failures.items() if failure]
        assert not report, "\n".join(report)
