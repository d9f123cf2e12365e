"""Grouped matmul and grouped matmul-add."""

import pytest
import torch

from tests.cases.grouped_matmul import add, functional_call, linear
from tests.support import layouts
from tests.support.data import each_float_type, each_half_type, eighths, half_and_single, normal
from tests.support.errors import refused
from tests.support.tolerance import same_bits
from torch_ext import functional, nn, raw

each_op = pytest.mark.parametrize("op", [functional_call, linear, add])
EMPTY_EXPERTS = [(162, 0, 2577, 446, 0, 83), (0, 0, 0), (0, 0, 5)]


def through_raw(case):
    def ours(grad, x, dy, group_ends):
        assert (
            raw.npu_groupmatmul_add_fp32(x=x, weight=dy, group_list=group_ends, grad=grad) is None
        )
        return grad

    return case.but(ours=ours)


@each_op
@each_float_type
@pytest.mark.parametrize(
    "sizes",
    [
        {"k": 43, "n": 6, "counts": (1, 43, 7)},
        {"k": 1, "n": 1, "counts": (1,)},
        {"k": 8, "n": 8, "counts": (1, 0, 2) * 22},
    ],
    ids=["odd", "one", "many groups"],
)
def test_sizes_need_no_alignment(device, op, dtype, sizes):
    op(dtype, **sizes).check(device)


@pytest.mark.parametrize("op", [functional_call, linear])
@half_and_single
@pytest.mark.parametrize("counts", EMPTY_EXPERTS)
def test_empty_experts(device, op, dtype, counts):
    op(dtype, counts=counts).check(device)


@half_and_single
@pytest.mark.parametrize("counts", EMPTY_EXPERTS)
def test_add_with_empty_experts(device, dtype, counts):
    """On exact data: tensor cores truncate, which over 2577 tokens passes fp32's tolerance."""
    case = add(dtype, counts=counts, draw=eighths)
    assert torch.equal(case.call(device).cpu(), case.reference(**case.inputs))


@each_half_type
@pytest.mark.parametrize("autocasts", [False, True])
def test_fp32_gradients_are_never_rounded_to_16_bits(device, dtype, autocasts):
    """They belong to fp32 parameters under autocast, or to 16-bit ones with a `grad_dtype`."""
    layer = nn.GroupedLinear(2, 8, 24, True, device, torch.float32 if autocasts else dtype)
    layer.weight.grad_dtype = layer.bias.grad_dtype = torch.float32
    x, dy = eighths(2, 300, 8), eighths(2, 300, 24).abs()
    with torch.autocast(device, dtype, enabled=autocasts):
        y = layer(x.flatten(0, 1).to(device, dtype), [300, 600])
    y.backward(dy.flatten(0, 1).to(device, dtype))
    for parameter, exact in ((layer.weight, dy.mT @ x), (layer.bias, dy.sum(1))):
        assert not torch.equal(exact.to(dtype).float(), exact)
        assert torch.equal(parameter.grad.cpu(), exact)


@pytest.mark.parametrize("counts", EMPTY_EXPERTS)
@pytest.mark.parametrize("trailing", [0, 3])
def test_empty_groups_block_keeps_its_bits(device, counts, trailing):
    case = add(torch.bfloat16, counts=counts, trailing=trailing)
    before, empty = case.inputs["grad"], torch.tensor(counts) == 0
    before[empty, 0, :3] = torch.tensor([-0.0, torch.nan, 1e-42])
    assert same_bits(case.call(device).cpu()[empty], before[empty])


@each_op
@pytest.mark.parametrize("form", ["int32", "int64", "int32 on host", "int64 on host", "list"])
def test_ends_in_every_form(device, op, form):
    case = op(torch.float16)
    ends, given = case.inputs["group_ends"], case.ours
    case = case.with_inputs(group_ends=ends.int() if "32" in form else ends)
    if form == "list":
        case = case.but(ours=lambda group_ends, **rest: given(group_ends=ends.tolist(), **rest))
    case.but(on_host=("group_ends",) if "host" in form else ()).check(device)


@each_half_type
def test_sum_is_never_rounded_to_16_bits(device, dtype):
    case = add(dtype, counts=(700, 3), draw=eighths)
    assert torch.equal(case.call(device).cpu(), case.reference(**case.inputs))


def test_sum_may_pass_the_range_of_fp16(device):
    case = add(torch.float16)
    for name in ("x", "dy"):
        case.inputs[name] *= 1000
    case.check(device)


def test_add_returns_grad_itself_and_autograd_notices(device):
    operands = add(torch.float32).place(device)
    version = operands["grad"]._version
    assert functional.grouped_matmul_add_(**operands) is operands["grad"]
    assert operands["grad"]._version > version


@each_float_type
def test_raw_has_the_originals_keywords_and_allows_trailing_rows(device, dtype):
    case = through_raw(add(dtype, trailing=3))
    case.check(device)
    ends = case.inputs["group_ends"].tolist()
    case.but(ours=lambda group_ends, **rest: case.ours(group_ends=ends, **rest)).check(device)


@half_and_single
@pytest.mark.parametrize("shape", [(64, 24), (1536,), (4, 384), (4, 24, 16)])
@pytest.mark.parametrize("offset", [0, 1, 6])
def test_grad_may_be_any_contiguous_view_into_a_bucket(device, dtype, shape, offset):
    case = add(dtype, draw=eighths)
    bucket, inside = eighths(1600), slice(offset, offset + 1536)
    expected = bucket.clone()
    expected[inside] = case.reference(
        **case.inputs | {"grad": bucket[inside].view(4, 16, 24)}
    ).ravel()
    bucket = bucket.to(device)
    case.ours(**case.place(device) | {"grad": bucket[inside].view(shape)})
    assert torch.equal(bucket.cpu(), expected)


@half_and_single
def test_memory_between_the_rows_of_grad_is_untouched(device, dtype):
    case = add(dtype)
    operands = case.place(device, {"grad": layouts.sliced})
    case.ours(**operands)
    assert operands["grad"]._base[..., 24:].isnan().all()


@each_op
@half_and_single
def test_junk_past_the_last_end_reaches_nothing(device, op, dtype):
    case = op(dtype, counts=(16, 24), trailing=24)
    operands = case.place(device)
    for name in {"x", "dy", "grad_output0"} & operands.keys():
        operands[name][40:] = torch.nan
    results = case.run(operands)
    case.verify(results, device)
    assert op is add or not (results["output0"][40:].any() or results["grad_x"][40:].any())


@each_op
@half_and_single
def test_nan_stays_in_its_group(device, op, dtype):
    case = op(dtype, counts=(5, 1, 7))
    operands = case.place(device)
    for name in {"x", "dy", "grad_output0"} & operands.keys():
        operands[name][5] = torch.nan
    for name, result in case.run(operands).items():
        spoiled = result.isnan().flatten(1).any(1).nonzero().flatten().tolist()
        assert spoiled == ([5] if len(result) == 13 else [1]), name


def test_general_path_reads_transposed_weights_in_place(simulator):
    case = functional_call(torch.float32)
    operands = case.place("sim", {"weight": lambda weight: weight.mT.contiguous().mT})
    operands["group_ends"] = case.inputs["group_ends"]
    with simulator.record() as run:
        case.ours(**case.arguments(operands))
    assert not {"aten::copy_", "aten::clone", "aten::cat"} & set(run.aten_calls)


@each_op
@pytest.mark.parametrize(
    ("ends", "mentions"),
    [
        ((7, 3, 12), [7, 3, "cumsum"]),
        ((-1, 5, 12), [-1]),
        ((3, 7, 13), [13, 12]),
        ((3, 4, 5), [5, 12, "cumsum"]),
    ],
    ids=["falling", "negative", "past the end", "rising counts"],
)
def test_bad_ends_on_the_host_are_refused_before_any_write(device, op, ends, mentions):
    case = op(torch.float32, counts=(3, 4, 5)).but(on_host=("group_ends",))
    operands = case.place(device) | {"group_ends": torch.tensor(ends)}
    with refused("group_ends", *mentions):
        case.step(operands)
    assert op is not add or same_bits(operands["grad"], case.inputs["grad"])


def test_allow_trailing_does_not_allow_an_end_past_the_rows(device):
    case = add(torch.float32, counts=(3, 4), trailing=2).but(on_host=("group_ends",))
    for entry in (case, through_raw(case)):
        with refused("group_ends|group_list", 10, 9):
            entry.with_inputs(group_ends=torch.tensor([3, 10])).call(device)


@pytest.mark.parametrize(
    ("dtype", "grad_type"),
    [
        (torch.float16, torch.float16),
        (torch.float32, torch.float64),
        (torch.float64, torch.float32),
    ],
)
def test_grad_has_the_accumulation_type(device, dtype, grad_type):
    with refused("grad", grad_type):
        add(dtype).with_inputs(grad=normal(4, 16, 24, dtype=grad_type)).call(device)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [((4, 16, 24), (0, 24, 1)), ((4, 16, 24), (200, 24, 1)), ((64, 24), (1, 64))],
    ids=["expanded", "overlapping", "flat and strided"],
)
def test_grad_that_overlaps_or_has_no_clear_order_is_refused(device, shape, strides):
    storage = torch.zeros(1536, device=device)
    operands = add(torch.float32).place(device)
    with refused("grad"):
        functional.grouped_matmul_add_(**operands | {"grad": storage.as_strided(shape, strides)})
    assert not storage.any()
