"""Patched models, sharded under torchrun, in two real processes, against one process."""

import torch

from tests.support import distributed_worker as worker
from tests.support.observe import run_two_ranks
from tests.support.ranks import assert_checks_pass, skip_without_two


def test_two_ranks_end_where_one_process_does(device, tmp_path):
    skip_without_two(device)
    run = run_two_ranks(worker, tmp_path, device)
    assert run.returncode == 0, run.stderr

    alone, start = worker.make_model("cpu"), worker.make_model("cpu").state_dict()
    worker.train(alone, range(worker.RANKS), "cpu")
    assert not [name for name, value in alone.state_dict().items() if value.equal(start[name])]
    for rank in range(worker.RANKS):
        results = torch.load(tmp_path / f"{rank}.pt", map_location="cpu")
        expected = dict.fromkeys(["ddp", "patched first", "sharded first"], alone.state_dict())
        torch.testing.assert_close(results, expected)


def test_each_way_of_sharding_gives_the_stock_models_results(device, tmp_path):
    from tests.support import sharding_worker  # It needs transformers.

    assert_checks_pass(sharding_worker, device, tmp_path)
