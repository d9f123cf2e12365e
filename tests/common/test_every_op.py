"""The rules that hold for every op: any type, any strides, any size, the same bits each time."""

from contextlib import nullcontext

import pytest
import torch

from tests import cases
from tests.cases import attention, each, grouped_matmul, lstm, rms_norm, softmax_dropout, swiglu
from tests.support import layouts
from tests.support.case import is_gradient
from tests.support.data import each_float_type, half_and_single
from tests.support.formats import HIFLOAT8
from tests.support.tolerance import assert_identical


@pytest.mark.sanitizer
@each(cases.ALL)
@each_float_type
def test_results_and_gradients(device, op, dtype):
    op(dtype).check(device)


@pytest.mark.sanitizer
@pytest.mark.parametrize("width", [1101, 16385])
def test_rows_that_several_warps_share(device, width):
    rows = {"leading": (5,), "width": width}
    rms_norm.functional_call(torch.float16, **rows).check(device)
    rms_norm.backward_quant_rowwise(torch.float16, format=HIFLOAT8, **rows).check(device)
    softmax_dropout.functional_call(torch.float16, shape=(5, width), p=0.5).check(device)


@each(cases.ALL)
@half_and_single
@pytest.mark.usefixtures("deterministic")
def test_results_are_initialised_and_the_same_each_time(device, op, dtype):
    case = op(dtype, 11)
    assert_identical(case.check(device), case.run(case.place(device)))


@each(cases.ALL)
@pytest.mark.parametrize("layout", layouts.STRIDED)
def test_any_strides_and_alignment(device, op, layout):
    op(torch.float16).check(device, layout)


@each(cases.ALL)
@pytest.mark.parametrize("first", range(3))
def test_each_operand_has_its_own_strides(device, op, first):
    """Kernels that took one operand's stride for another's would pass the test above."""
    case = op(torch.float32)
    turns = [
        layouts.contiguous,
        layouts.every_second_column,
        layouts.column_major,
        layouts.odd_pitch,
    ]
    layout = {name: turns[index % 4] for index, name in enumerate(case.operands, first)}
    case.check(device, layout)


@each(cases.WITH_AUTOGRAD | cases.RAW)
def test_gradient_of_a_sum(device, op):
    case = op(torch.float32)
    ones = {
        name: torch.ones_like(case.operands[name]) for name in filter(is_gradient, case.operands)
    }
    case.with_inputs(**ones).check(device, dict.fromkeys(ones, layouts.broadcast))


@pytest.mark.parametrize("op", [swiglu.functional_call, rms_norm.functional_call])
def test_many_rows_of_a_wider_tensor(device, op):
    def first_columns(tensor):
        return torch.nn.functional.pad(tensor, (0, 128), value=torch.nan)[..., :256]

    op(torch.bfloat16, 7, width=256).check(device, first_columns)


def check_far_apart(case, device, dim):
    operands = case.operands.items()
    spread = [name for name, tensor in operands if tensor.dim() > dim and tensor.shape[dim] > 1]
    # A GPU really allocates the gaps, and has room for those of one operand.
    for names in [[name] for name in spread] if device == "cuda" else [spread]:
        case.check(device, dict.fromkeys(names, layouts.far_along(dim)))


@pytest.mark.usefixtures("large")
@each(cases.ALL)
@half_and_single
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_offsets_past_32_bits(device, op, dtype, dim):
    check_far_apart(op(dtype, 4), device, dim)


@pytest.mark.usefixtures("large")
def test_sequences_of_one_step_past_32_bits(device):
    """With more steps, rows that lie so could not be one matrix, and would be copied."""
    check_far_apart(lstm.functional_call(torch.float32, steps=1), device, 1)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        (swiglu.functional_call, {"width": 3}),
        (swiglu.into_out, {"width": 3}),
        (rms_norm.functional_call, {"width": 3}),
        (rms_norm.backward_quant, {"width": 3}),
        (rms_norm.dequantize, {"width": 3}),
        (softmax_dropout.functional_call, {"width": 3, "mask": "additive"}),
        (attention.module, {"heads": 1, "head_size": 3, "norm_add": True, "p": 0.5}),
        (lstm.functional_call, {"width": 3}),
    ],
)
def test_neighbouring_columns_past_32_bits(device, op, sizes):
    check_far_apart(op(torch.float16, **sizes), device, -1)


@each(cases.ALL)
@half_and_single
@pytest.mark.usefixtures("deterministic")
def test_empty_batch(device, op, dtype):
    op(dtype, 0).check(device)


@half_and_single
@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        (swiglu.packed, {"width": 0}),
        (rms_norm.functional_call, {"width": 0}),
        (rms_norm.dequantize, {"width": 0}),
        (softmax_dropout.functional_call, {"width": 0, "mask": "additive", "p": 0.5}),
        (softmax_dropout.raw_pair, {"width": 0}),
        (attention.sdpa, {"queries": 0, "is_causal": True}),
        (attention.sdpa, {"keys": 0}),
        (attention.module, {"queries": 0, "norm_add": True, "bias": True}),
        (attention.module, {"keys": 0, "cross": True, "bias": True}),
        (attention.raw_pair, {"keys": 0, "variant": "encdec_multihead_attn"}),
        (lstm.functional_call, {"steps": 0, "layers": 2, "directions": 2}),
        (grouped_matmul.functional_call, {"k": 0}),
        (grouped_matmul.functional_call, {"n": 0}),
        (grouped_matmul.add, {"k": 0}),
    ],
)
@pytest.mark.usefixtures("deterministic")
def test_other_empty_dimensions(device, dtype, op, sizes):
    op(dtype, **sizes).check(device)


@pytest.fixture
def beyond_the_grid(request, device):
    """A size that no grid's y or z dimension holds. The simulator's limits are lowered to suit."""
    is_sim = device == "sim"
    with (
        request.getfixturevalue("simulator").limits(grid_y=7, grid_z=7) if is_sim else nullcontext()
    ):
        yield 65536 if device == "cuda" else 67


@each(
    {
        "swiglu": lambda n: swiglu.packed(torch.float16, n, width=4),
        "rms_norm": lambda n: rms_norm.functional_call(torch.float32, n, width=4),
        "quant": lambda n: rms_norm.backward_quant_rowwise(torch.float16, n, width=4),
        "dequantize": lambda n: rms_norm.dequantize(torch.float16, n, width=4),
        "softmax": lambda n: softmax_dropout.functional_call(
            torch.float16, shape=(n, 8, 4, 4), p=0.5
        ),
        "sdpa": lambda n: attention.sdpa(torch.float16, n, heads=8, queries=4, keys=4, head_size=2),
        "block": lambda n: attention.module(
            torch.float32, n, heads=8, queries=4, head_size=1, norm_add=True
        ),
        "lstm": lambda n: lstm.functional_call(torch.float32, n, ragged=True),
        "lstm_steps": lambda n: lstm.long_sequence(torch.float32, n),
        "groups": lambda n: grouped_matmul.add(torch.float16, counts=(1,) * n, k=2, n=2),
    }
)
def test_no_dimension_is_limited_by_the_grid(device, beyond_the_grid, op):
    op(beyond_the_grid).check(device)
