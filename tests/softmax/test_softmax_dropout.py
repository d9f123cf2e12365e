"""Masked softmax-dropout. test_dropout.py has what holds for every dropout mask."""

import pytest
import torch

from tests.cases import softmax_dropout
from tests.cases.softmax_dropout import (
    cancelling_in_softmax,
    functional_call,
    raw_backward,
    raw_forward,
    raw_pair,
    with_huge_mask,
)
from tests.support import layouts
from tests.support.data import (
    ROW_WIDTHS,
    additive_mask,
    each_float_type,
    each_half_type,
    half_and_single,
    hiding_mask,
    normal,
)
from tests.support.errors import refused
from tests.support.observe import recorded
from tests.support.tolerance import same_bits
from torch_ext import functional, raw

each_pair = pytest.mark.parametrize("additive", [False, True], ids=["hiding", "additive"])


@each_float_type
@pytest.mark.parametrize("width", ROW_WIDTHS)
def test_rows_of_any_width(device, dtype, width):
    functional_call(dtype, shape=(2, 1, 3, width), mask="additive", p=0.25).check(device)


@half_and_single
@pytest.mark.parametrize("width", ROW_WIDTHS)
def test_raw_rows_of_any_width(device, dtype, width):
    raw_pair(dtype, 2, queries=2, width=width, mask="padding", p=0.25).check(device)


@half_and_single
@pytest.mark.parametrize("peak", [0, 8200, 33000])
def test_long_row_with_its_maximum_anywhere(device, dtype, peak):
    case = functional_call(dtype, shape=(2, 33001))
    case.inputs["scores"][:, peak] = 12
    case.check(device)


@pytest.mark.parametrize("shape", [(43,), (301, 6), (2, 3, 2, 3, 2, 3, 2, 5)])
def test_any_rank(device, shape):
    case = functional_call(torch.float32, shape=shape, p=0.5)
    case.check(device)
    case.check(device, layouts.column_major)


@pytest.mark.parametrize("kind", [torch.bool, torch.uint8, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "shape",
    [(3, 2, 5, 43), (3, 1, 1, 43), (1, 1, 5, 43), (1, 2, 1, 43), (3, 2, 5, 1), (1, 1, 1, 1)],
)
def test_masks_of_every_type_broadcast(device, kind, shape):
    mask = (additive_mask if kind.is_floating_point else hiding_mask)(*shape, dtype=kind)
    if kind == torch.uint8:
        mask *= torch.randint(1, 256, shape, dtype=kind)
    case = functional_call(torch.float16, width=43, scale=0.7).with_inputs(mask=mask)
    if kind.is_floating_point and shape[-1] == 1:
        case = cancelling_in_softmax(case, "grad_mask")
    case.check(device)


@each_half_type
def test_fp32_mask_is_not_rounded(device, dtype):
    case = functional_call(dtype).with_inputs(mask=1000 + normal(3, 1, 5, 40))
    case.check(device)


def test_fp32_mask_with_fp64_scores(device):
    case = functional_call(torch.float64).with_inputs(mask=additive_mask(3, 1, 5, 40))
    case.but(constants=("mask",)).check(device)


@half_and_single
@pytest.mark.parametrize("shape", [(2, 43, 43), (2, 5, 43), (2, 43, 5), (1, 3, 16385), (1, 1, 1)])
@pytest.mark.parametrize("mask", [None, "padding"])
def test_causal_aligns_top_left_and_combines(device, dtype, shape, mask):
    functional_call(dtype, shape=shape, mask=mask, is_causal=True, p=0.25).check(device)


@pytest.mark.parametrize("scale", [0.125, -1.5, 0.0])
@pytest.mark.parametrize("mask", ["padding", "additive"])
def test_scale_applies_to_the_scores_alone(device, scale, mask):
    functional_call(torch.float32, mask=mask, scale=scale).check(device)


@half_and_single
def test_scaled_scores_may_pass_the_types_range(device, dtype):
    case = functional_call(dtype, scale=4.0)
    case.with_inputs(scores=normal(3, 40, dtype=dtype, std=15000)).check(device)


@each_float_type
@pytest.mark.parametrize("hidden", [True, -torch.inf])
@pytest.mark.parametrize("width", [43, 16385])
def test_row_with_nothing_visible_gives_zeros(device, dtype, hidden, width):
    mask = torch.zeros(3, width, dtype=torch.bool if hidden is True else dtype)
    mask[1] = hidden
    results = functional_call(dtype, shape=(3, width), p=0.25).with_inputs(mask=mask).check(device)
    assert not any(result[1].any() for result in results.values())


@half_and_single
@pytest.mark.parametrize(("queries", "keys"), [(600, 600), (2, 33001)])
def test_only_the_last_ten_keys_are_visible(device, dtype, queries, keys):
    age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    case = functional_call(dtype, shape=(queries, keys))
    case.with_inputs(mask=(age < 0) | (age >= 10)).check(device)


@each_float_type
def test_finfo_min_is_an_ordinary_number(device, dtype):
    mask = torch.zeros(3, 43, dtype=dtype)
    mask[0, :20] = mask[1] = torch.finfo(dtype).min
    results = with_huge_mask(functional_call(dtype, shape=(3, 43)), "mask", mask).check(device)
    assert not results["output0"][0, :20].any()
    assert results["output0"][1].double().sum().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_hidden_scores_reach_nothing(device, junk):
    case = functional_call(torch.float32, shape=(3, 9, 9), mask="padding", is_causal=True)
    hidden = case.inputs["mask"] | torch.ones(9, 9, dtype=torch.bool).triu(1)
    case.inputs["scores"].masked_fill_(hidden, junk)
    case.check(device)


@each_float_type
@pytest.mark.parametrize("column", [0, 42])
def test_visible_nan_spoils_its_own_row(device, dtype, column):
    scores = normal(3, 43, dtype=dtype)
    scores[1, column] = torch.nan
    spoiled = functional.softmax_dropout(scores.to(device)).isnan().cpu()
    assert spoiled.sum(-1).tolist() == [0, 43, 0]


def test_eval_mode_is_plain_softmax(device):
    functional_call(torch.float32, shape=(4, 4, 4), p=0.1, training=False).check(device)


def test_broadcast_mask_is_read_in_place(simulator):
    run = recorded(simulator, functional_call(torch.float16, mask="padding"), layouts.sliced)
    # The one copy is the snapshot of the mask that backward reads.
    assert (len(run.kernels), list(run.aten_calls)) == (2, ["aten::copy_"])


@each_float_type
@pytest.mark.parametrize(
    "options", [{}, {"additive": True}, {"mask": "padding"}, {"mask": "additive"}]
)
@pytest.mark.parametrize("p", [0.0, 0.25])
def test_raw_pairs(device, dtype, options, p):
    raw_pair(dtype, width=43, p=p, **options).check(device)


@each_float_type
@each_pair
def test_raw_wholly_padded_item_gives_zeros(device, dtype, additive):
    case = raw_pair(dtype, mask="additive" if additive else "padding", p=0.25)
    case.inputs["pad_mask"][1] = -torch.inf if additive else True
    assert not any(result[2:4].any() for result in case.check(device).values())


@each_float_type
def test_raw_finfo_min_is_an_ordinary_number(device, dtype):
    mask = torch.zeros(3, 40, dtype=dtype)
    mask[0, :20] = mask[1] = torch.finfo(dtype).min
    results = with_huge_mask(raw_pair(dtype, additive=True), "pad_mask", mask).check(device)
    assert results["output0"].any(-1).all()


@pytest.mark.parametrize("mask_type", [torch.uint8, torch.float32])
def test_raw_masks_may_be_uint8_or_fp32(device, mask_type):
    additive = mask_type.is_floating_point
    mask = additive_mask(3, 40) if additive else 200 * hiding_mask(3, 40, dtype=mask_type)
    raw_pair(torch.float16, additive=additive).with_inputs(pad_mask=mask).check(device)


@each_pair
def test_raw_mask_is_uint8_and_one_keeps(device, additive):
    results = raw_forward(normal(4, 5, 43).to(device), None, heads=2, p=0.5, additive=additive)
    assert isinstance(results, list)
    dropped, keep, probabilities = (result.cpu() for result in results)
    assert (keep.dtype, keep.unique().tolist()) == (torch.uint8, [0, 1])
    assert torch.equal(dropped, 2 * probabilities * keep)


@each_pair
@pytest.mark.parametrize("options", [{"p": 0.1, "training": False}, {"p": 0.0}])
def test_raw_without_dropout_keeps_everything(device, additive, options):
    input = normal(4, 4, 4).to(device)
    dropped, keep, probabilities = raw_forward(input, None, heads=2, additive=additive, **options)
    assert same_bits(dropped, probabilities)
    dtype = torch.uint8 if options.get("training", True) else torch.int8
    assert same_bits(keep, torch.ones(4, 4, 4, dtype=dtype))


@each_pair
def test_raw_backward_applies_the_mask_and_rate_it_is_given(device, additive):
    scores, dout = normal(4, 5, 43).requires_grad_(), normal(4, 5, 43)
    keep = hiding_mask(4, 5, 43, dtype=torch.uint8)
    probabilities = scores.softmax(-1)
    softmax_dropout.dropout(probabilities, keep, 0.2).backward(dout)
    given = (tensor.detach().to(device) for tensor in (dout, probabilities, keep))
    dinput = raw_backward(*given, None, heads=2, p=0.2, additive=additive)
    torch.testing.assert_close(dinput.cpu(), scores.grad)


@each_pair
def test_raw_takes_apexs_placeholders(device, additive):
    input, dout, no_mask = normal(4, 5, 6).to(device), normal(4, 5, 6).to(device), torch.tensor([])
    prefix = "additive_mask" if additive else "mask"
    forward = getattr(raw, f"{prefix}_softmax_dropout_forward")
    _, keep, probabilities = forward(False, True, 2, input, no_mask, 0.25)
    torch.testing.assert_close(probabilities.cpu(), input.cpu().softmax(-1))

    saved = (dout, probabilities, keep, *([] if additive else [no_mask]))
    backward = getattr(raw, f"{prefix}_softmax_dropout_backward")
    dinput = backward(torch.tensor(False), torch.tensor(2), *saved, torch.tensor(0.25))
    assert same_bits(dinput, raw_backward(*saved[:3], None, heads=2, p=0.25, additive=additive))


def test_raw_ignores_a_mask_without_use_mask(device):
    input, mask = normal(4, 5, 6).to(device), torch.ones(2, 6, dtype=torch.bool, device=device)
    _, _, probabilities = raw.mask_softmax_dropout_forward(False, True, 2, input, mask, 0.0)
    torch.testing.assert_close(probabilities.cpu(), input.cpu().softmax(-1))


@pytest.mark.parametrize("pad_mask", [None, torch.tensor([])], ids=["None", "empty"])
def test_raw_use_mask_needs_a_mask(device, pad_mask):
    input = torch.zeros(4, 5, 6, device=device)
    with refused("use_mask", "pad_mask"):
        raw.mask_softmax_dropout_forward(True, True, 2, input, pad_mask, 0.0)


@pytest.mark.parametrize(("shape", "is_causal"), [((), False), ((5,), True)])
def test_scores_need_their_dimensions(device, shape, is_causal):
    with refused("scores", 1 + is_causal):
        functional.softmax_dropout(torch.zeros(shape, device=device), is_causal=is_causal)


def test_mask_needs_the_rank_of_the_scores(device):
    scores = torch.zeros(5, 5, 5, device=device)
    with refused("mask", 3, "2|5, 5"):
        functional.softmax_dropout(scores, scores[0])


def test_float_mask_is_fp32_or_of_the_scores_type(device):
    scores = torch.zeros(2, 5, dtype=torch.float16, device=device)
    with refused("mask", torch.bfloat16):
        functional.softmax_dropout(scores, scores.bfloat16())


@each_pair
@pytest.mark.parametrize("heads", [3, 0, -2])
def test_raw_heads_must_divide_the_batch(device, additive, heads):
    input = torch.zeros(4, 5, 6, device=device)
    mask = torch.zeros(2, 6, dtype=torch.float32 if additive else torch.bool, device=device)
    with refused("heads", heads):
        raw_forward(input, mask, heads=heads, p=0.0, additive=additive)


@each_pair
def test_raw_refuses_the_other_pairs_mask(device, additive):
    mask = torch.zeros(2, 6, dtype=torch.bool if additive else torch.float32, device=device)
    with refused("pad_mask", mask.dtype):
        raw_forward(torch.zeros(4, 5, 6, device=device), mask, heads=2, p=0.0, additive=additive)
