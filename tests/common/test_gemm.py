"""The products that cuBLAS would refuse, on the general path of a grouped matmul."""

import pytest
import torch

from tests.cases import grouped_matmul
from tests.support import layouts
from tests.support.data import half_and_single
from tests.support.observe import recorded


@pytest.mark.usefixtures("large")
@half_and_single
@pytest.mark.parametrize("name", ["x", "dy", "grad"])
def test_rows_further_apart_than_an_int_holds(device, dtype, name):
    case = grouped_matmul.add(dtype, counts=(2,), k=2, n=3)
    case.check(device, {name: layouts.far_along(-2)})


def test_sums_stay_in_fp32_when_pytorchs_do_not(device):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        grouped_matmul.add(torch.float16, k=3, n=5).check(device)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_bf16_is_widened_before_ampere(simulator):
    case = grouped_matmul.add(torch.bfloat16, k=3, n=5).but(on_host=("group_ends",))
    with simulator.limits(capability=75):
        case.check("sim")
        assert "aten::copy_" in recorded(simulator, case).aten_calls
