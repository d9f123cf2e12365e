"""The ops on DTensors, in two real processes, against one. `dtensor_worker` has the checks."""

import pytest
import torch

from tests.support import dtensor_worker as worker
from tests.support.observe import run_two_ranks


def test_two_ranks_compute_what_one_process_does(device, tmp_path):
    if device == "sim":
        pytest.skip("the simulator has no collectives")
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run = run_two_ranks(worker, tmp_path, device)
    assert run.returncode == 0, run.stderr
    for rank in range(worker.RANKS):
        failures = torch.load(tmp_path / f"{rank}.pt")
        assert list(failures) == list(worker.CHECKS)
        report = [f"{name}: {failure}" for name, failure in failures.items() if failure]
        assert not report, "\n".join(report)
