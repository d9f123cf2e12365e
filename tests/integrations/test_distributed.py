"""DDP and FSDP2 under torchrun, in two real processes, against one process."""

import pytest
import torch

from tests.support import distributed_worker as worker
from tests.support.observe import run_interpreter


def test_two_ranks_end_where_one_process_does(device, tmp_path):
    if device == "sim":
        pytest.skip("the simulator has no collectives")
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    # The ranks meet through files and talk over loopback, so no port faces the network.
    run = run_interpreter(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/run"),
        *("-m", worker.__name__, str(tmp_path), device),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
    )
    assert run.returncode == 0, run.stderr

    alone, start = worker.make_model("cpu"), worker.make_model("cpu").state_dict()
    worker.train(alone, range(worker.RANKS), "cpu")
    assert not [name for name, value in alone.state_dict().items() if value.equal(start[name])]
    for rank in range(worker.RANKS):
        results = torch.load(tmp_path / f"{rank}.pt", map_location="cpu")
        expected = dict.fromkeys(["ddp", "patched first", "sharded first"], alone.state_dict())
        torch.testing.assert_close(results, expected)
