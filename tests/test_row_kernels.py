"""The paths of the row kernels. On CUDA, aligned 16-bit rows have kernels of their own."""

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


def are_usual(run):
    return {"true>" in name for name in run.kernels if "Team<" in name}


@each_case
@pytest.mark.parametrize(
    ("width", "layout", "is_usual"),
    [
        (40, layouts.contiguous, True),
        (40, layouts.sliced, True),
        (16384, layouts.contiguous, True),
        (16392, layouts.contiguous, False),
        (44, layouts.sliced, False),
        (40, layouts.misaligned, False),
    ],
)
def test_choice_of_kernel(simulator, case, width, layout, is_usual):
    run = recorded(simulator, case(torch.float16, batch=1, width=width), layout)
    assert are_usual(run) == {is_usual}


@each_case
@each_half_type
@pytest.mark.parametrize("layout", [layouts.misaligned, layouts.odd_pitch])
def test_one_operand_is_enough_to_need_the_other_kernel(accelerator, case, dtype, layout):
    made = case(dtype, width=40)
    for name in made.operands:
        made.check(accelerator, {name: layout})


@pytest.mark.sanitizer
@each_case
@each_half_type
@pytest.mark.parametrize("width", [1096, 1099])
def test_both_kernels(accelerator, case, dtype, width):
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
def test_masks_of_aligned_rows(accelerator, kind, is_causal):
    shape = (1, 1, 70, 264)
    mask = (additive_mask if kind.is_floating_point else hiding_mask)(*shape, dtype=kind)
    if kind == torch.uint8:
        mask *= torch.randint(1, 256, shape, dtype=kind)
    case = softmax_dropout.functional_call(
        torch.float16, shape=(2, *shape[1:]), scale=0.7, is_causal=is_causal, p=0.25
    )
    case.with_inputs(mask=mask).check(accelerator)
