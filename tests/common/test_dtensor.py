"""The ops on DTensors, in two real processes, against one. `dtensor_worker` has the checks."""

from tests.support import dtensor_worker
from tests.support.ranks import assert_checks_pass


def test_two_ranks_compute_what_one_process_does(device, tmp_path):
    assert_checks_pass(dtensor_worker, device, tmp_path)
