"""The paths of the row kernels. On CUDA, some kinds of 16-bit rows have kernels of their own."""

import re

import pytest
import torch

from tests.cases import attention, rms_norm, softmax_dropout
from tests.support import layouts
from tests.support.data import additive_mask, each_half_type, hiding_mask
from tests.support.observe import recorded
from tests.support.tolerance import assert_identical

CASES = {
    "rms_norm": rms_norm.functional_call,
    "quantised": rms_norm.backward_quant,
    "softmax_dropout": lambda dtype, **sizes: softmax_dropout.functional_call(
        dtype, mask="padding", p=0.25, **sizes
    ),
    "raw_softmax_dropout": lambda dtype, **sizes: softmax_dropout.raw_pair(
        dtype, mask="padding", p=0.25, **sizes
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())


def row_kinds(run):
    numbers = re.findall(r"RowKind\)(\d)", " ".join(run.kernels))
    return {("any", "aligned", "interleaved")[int(number)] for number in numbers}


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize(
    ("width", "layout", "kind"),
    [
        (40, layouts.contiguous, "aligned"),
        (40, layouts.sliced, "aligned"),
        (16384, layouts.contiguous, "aligned"),
        (16392, layouts.contiguous, "any"),
        (44, layouts.sliced, "any"),
        (128, layouts.misaligned, "any"),
        (129, layouts.contiguous, "interleaved"),
        (16384, layouts.misaligned, "interleaved"),
        (200, layouts.column_major, "any"),
    ],
)
def test_choice_of_kernel(simulator, op, width, layout, kind):
    run = recorded(simulator, CASES[op](torch.float16, batch=1, width=width), layout)
    assert row_kinds(run) == {"any" if kind == "interleaved" and "softmax" not in op else kind}


@each_case
@each_half_type
@pytest.mark.parametrize("layout", [layouts.misaligned, layouts.odd_pitch])
@pytest.mark.parametrize("width", [40, 136])
def test_one_operand_is_enough_to_need_another_kernel(accelerator, case, dtype, layout, width):
    made = case(dtype, width=width)
    for name in made.operands:
        made.check(accelerator, {name: layout})


@pytest.mark.sanitizer
@each_case
@each_half_type
@pytest.mark.parametrize("width", [99, 1096, 1099])
def test_each_kernel(accelerator, case, dtype, width):
    case(dtype, batch=2, width=width).check(accelerator)


@pytest.mark.sanitizer
@each_half_type
@pytest.mark.parametrize("head_size", [4, 5])
def test_both_kernels_of_layer_norm(accelerator, dtype, head_size):
    attention.module(dtype, norm_add=True, head_size=head_size).check(accelerator)


@each_half_type
@pytest.mark.parametrize("width", [40, 1096])
def test_a_norm_does_not_depend_on_its_layout(device, dtype, width):
    case = rms_norm.functional_call(dtype, width=width)
    misaligned = case.place(device, layouts.misaligned)
    assert_identical(case.run(case.place(device)), case.run(misaligned))


@pytest.mark.parametrize("kind", [torch.uint8, torch.float16, torch.float32])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 70, 264), (1, 1, 263, 261)])
def test_masks_of_aligned_and_interleaved_rows(accelerator, kind, is_causal, shape):
    mask = (additive_mask if kind.is_floating_point else hiding_mask)(*shape, dtype=kind)
    if kind == torch.uint8:
        mask *= torch.randint(1, 256, shape, dtype=kind)
    case = softmax_dropout.functional_call(
        torch.float16, shape=(2, *shape[1:]), scale=0.7, is_causal=is_causal, p=0.25
    )
    case.with_inputs(mask=mask).check(accelerator)


@pytest.mark.parametrize("width", [136, 133])
def test_hidden_scores_of_aligned_and_interleaved_rows_reach_nothing(accelerator, width):
    """The kernels read some of them: those of a mask, and those just past the diagonal."""
    shape = (2, width, width)
    case = softmax_dropout.functional_call(
        torch.float16, shape=shape, mask="padding", is_causal=True, p=0.25
    )
    case.inputs["mask"][1] = True
    expected = case.check(accelerator)
    hidden = case.inputs["mask"] | torch.ones(shape, dtype=torch.bool).triu(1)
    junk = {
        name: case.operands[name].masked_fill(hidden, torch.nan)
        for name in ("scores", "grad_output0")
    }
    found = case.run(case.with_inputs(**junk).place(accelerator))
    assert all(torch.equal(found[name], expected[name]) for name in expected)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("name", ["scores", "mask", "grad_output0"])
def test_interleaved_rows_past_32_bits(accelerator, name):
    case = softmax_dropout.functional_call(torch.float16, width=133, mask="additive")
    case.check(accelerator, {name: layouts.far_apart})
