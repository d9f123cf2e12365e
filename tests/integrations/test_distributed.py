"""DDP and FSDP2 under torchrun, in two real processes, against one process."""

import pytest
import torch

from tests.support import distributed_worker as worker
from tests.support.observe import run_two_ranks


def test_two_ranks_end_where_one_process_does(device, tmp_path):
    if device == "sim":
        pytest.skip("the simulator has no collectives")
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run = run_two_ranks(worker, tmp_path, device)
    assert run.returncode == 0, run.stderr

    alone, start = worker.make_model("cpu"), worker.make_model("cpu").state_dict()
    worker.train(alone, range(worker.RANKS), "cpu")
    assert not [name for name, value in alone.state_dict().items() if value.equal(start[name])]
    for rank in range(worker.RANKS):
        results = torch.load(tmp_path / f"{rank}.pt", map_location="cpu")
        expected = dict.fromkeys(["ddp", "patched first", "sharded first"], alone.state_dict())
        torch.testing.assert_close(results, expected)
