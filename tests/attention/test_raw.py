"""The six pairs of attention entry points that Apex had."""

import pytest
import torch

from tests.cases.attention import SIGNATURES, block_reference, raw_backward, raw_forward, raw_pair
from tests.cases.softmax_dropout import with_huge_mask
from tests.support import layouts
from tests.support.case import on_cpu
from tests.support.data import each_float_type, half_and_single, hiding_mask, normal
from tests.support.errors import refused
from tests.support.tolerance import assert_identical, same_bits

ADDITIVE = "self_attn_bias_additive_mask"
VARIANTS_AND_MASKS = [
    (variant, mask)
    for variant in SIGNATURES
    for mask in ([None, "additive"] if variant == ADDITIVE else [None, "padding", "time"])
]

each_variant = pytest.mark.parametrize("variant", SIGNATURES)
each_hiding_variant = pytest.mark.parametrize("variant", sorted(set(SIGNATURES) - {ADDITIVE}))


def inputs_on(device, variant, **options):
    inputs = raw_pair(torch.float32, variant=variant, **options).inputs
    return {name: tensor.to(device) for name, tensor in inputs.items()}


@each_float_type
@pytest.mark.parametrize(("variant", "mask"), VARIANTS_AND_MASKS)
def test_every_result_and_gradient(device, dtype, variant, mask):
    raw_pair(dtype, variant=variant, mask=mask, p=0.25).check(device)


@each_variant
@pytest.mark.parametrize(
    "sizes",
    [
        {"heads": 3, "head_size": 6, "queries": 43, "keys": 19},
        {"batch": 1, "heads": 1, "head_size": 1, "queries": 1, "keys": 1},
    ],
)
def test_odd_sizes_without_dropout(device, variant, sizes):
    raw_pair(torch.float32, variant=variant, **sizes).check(device)


@half_and_single
@pytest.mark.parametrize("keys", [1025, 1088, 2049, 16385])
def test_long_rows(device, dtype, keys):
    options = {"queries": 3, "keys": keys, "head_size": 2, "mask": "padding", "p": 0.25}
    raw_pair(dtype, 1, variant="encdec_multihead_attn", **options).check(device)


@each_variant
def test_wholly_padded_item(device, variant):
    additive = variant == ADDITIVE
    case = raw_pair(torch.float32, variant=variant, mask="additive" if additive else "padding")
    case.inputs["padding"][1] = -torch.inf if additive else True
    case.check(device)


@each_float_type
def test_finfo_min_is_an_ordinary_number(device, dtype):
    mask = torch.zeros(3, 5, dtype=dtype)
    mask[0, :3] = mask[1] = torch.finfo(dtype).min
    case = with_huge_mask(raw_pair(dtype, variant=ADDITIVE), "padding", mask)
    out = case.check(device)["output0"]
    assert out.any(-1).all()


def test_each_query_sees_its_last_ten_keys(device):
    window = torch.ones(600, 600, dtype=torch.bool).tril().triu(-9)
    case = raw_pair(torch.float16, 1, variant="self_attn", heads=1, queries=600)
    case.with_inputs(time=~window).check(device)


@each_variant
def test_any_strides(device, variant):
    mask = "additive" if variant == ADDITIVE else "padding"
    case = raw_pair(torch.float16, variant=variant, mask=mask, p=0.25)
    case.check(device, layouts.column_major)


@each_variant
@pytest.mark.parametrize("layout", [layouts.column_major, layouts.odd_pitch, layouts.misaligned])
def test_backward_reads_what_was_saved_with_any_strides(device, variant, layout):
    mask = "additive" if variant == ADDITIVE else "padding"
    saved = raw_forward(variant, inputs_on(device, variant, mask=mask), p=0.25)
    dout = normal(*saved["out"].shape).to(device)
    moved = {name: layout(tensor) for name, tensor in saved.items()}
    ours, expected = (on_cpu(raw_backward(variant, dout, s, p=0.25)) for s in (moved, saved))
    torch.testing.assert_close(ours, expected)


@each_hiding_variant
@pytest.mark.parametrize("mask", ["padding", "time"])
def test_any_non_zero_byte_hides(device, variant, mask):
    case = raw_pair(torch.float32, variant=variant, mask=mask)
    case.with_inputs(**{mask: 128 * case.inputs[mask].byte()}).check(device)


@each_variant
@pytest.mark.parametrize("options", [{"p": 0.25, "training": False}, {"p": 0.0}])
def test_without_dropout_the_masks_are_ones(device, variant, options):
    given = inputs_on(device, variant)
    saved = raw_forward(variant, given, **options)
    for name in {"M", "M2"} & saved.keys():
        shape = saved["Pd" if name == "M" else "out"].shape
        dtype = torch.uint8 if options.get("training", True) else torch.int8
        assert same_bits(saved[name], torch.ones(shape, dtype=dtype))
    assert same_bits(saved["Pd"], saved.get("P", saved["Pd"]))
    assert same_bits(saved["out"], raw_forward(variant, given)["out"])


@each_variant
def test_dropout_masks_are_bytes_of_zero_and_one(device, variant):
    saved = raw_forward(variant, inputs_on(device, variant), p=0.5)
    for name in {"M", "M2"} & saved.keys():
        assert (saved[name].dtype, saved[name].cpu().unique().tolist()) == (torch.uint8, [0, 1])


@each_variant
@pytest.mark.parametrize("pad_mask", ["empty", "ignored"])
@pytest.mark.parametrize("use_time_mask", [False, True])
def test_no_mask_without_use_mask(device, variant, pad_mask, use_time_mask):
    given = inputs_on(device, variant)
    mask = torch.tensor([]) if pad_mask == "empty" else hiding_mask(5, 5).to(device)
    saved = raw_forward(variant, given | {"pad_mask": mask}, flags=(False, use_time_mask))
    assert same_bits(saved["out"], raw_forward(variant, given)["out"])


def test_additive_pair_ignores_use_time_mask(device):
    given = inputs_on(device, ADDITIVE, mask="additive")
    saved = raw_forward(ADDITIVE, given, flags=(True, True))
    assert same_bits(saved["out"], raw_forward(ADDITIVE, given)["out"])


@each_variant
def test_backward_takes_apexs_placeholders(device, variant):
    saved = raw_forward(variant, inputs_on(device, variant), p=0.25)
    dout = normal(*saved["out"].shape).to(device)
    as_tensors = {"heads": torch.tensor(2), "p": torch.tensor(0.25)}
    assert_identical(
        raw_backward(variant, dout, saved | {"pad_mask": torch.tensor([])}, **as_tensors),
        raw_backward(variant, dout, saved, p=0.25),
    )


@each_variant
def test_backward_applies_the_masks_and_rate_it_is_given(device, variant):
    given = raw_pair(torch.float64, variant=variant).inputs
    leaves = [tensor.requires_grad_() for tensor in given.values()]
    keys = 7 if "xkv" in given else 5
    masks = {"M": hiding_mask(6, 5, keys).byte(), "M2": hiding_mask(5, 3, 16).byte()}
    found = block_reference(2, 0.2, **given, **masks)
    dout = torch.randn_like(found["out"])
    expected = dict(zip(given, torch.autograd.grad(found["out"], leaves, dout), strict=True))

    saved = {name: tensor.detach().to(device) for name, tensor in (given | found | masks).items()}
    gradients = raw_backward(variant, dout.to(device), saved | {"pad_mask": None}, p=0.2)
    torch.testing.assert_close(gradients, expected, check_device=False)


@each_variant
@pytest.mark.parametrize("heads", [3, 0, -2])
def test_heads_must_divide_the_width(device, variant, heads):
    with refused("heads", heads):
        raw_forward(variant, inputs_on(device, variant), heads=heads)


@each_variant
def test_use_mask_needs_a_mask(device, variant):
    with refused("pad_mask"):
        raw_forward(variant, inputs_on(device, variant), flags=(True, False))


@each_variant
def test_mask_of_the_other_kind_is_refused(device, variant):
    given = inputs_on(device, variant, mask="padding" if variant == ADDITIVE else "additive")
    with refused("pad_mask", given["padding"].dtype):
        raw_forward(variant, given)
