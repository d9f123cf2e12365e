"""Conversion to and from the 8-bit formats, with exact inputs."""

import math

import numpy as np
import pytest
import torch

from tests.support.formats import ALL_BYTES, E4M3, E5M2, HIFLOAT8, INT8, each_format
from torch_ext import functional


def encode(numbers, format, device, scale=1.0, **options):
    """With x = 0 and gamma = rstd = 1, the gradient that is quantised is dy itself."""
    dy = torch.as_tensor(numbers).to(device)
    ones = torch.ones_like(dy)
    codes, _ = functional.rms_norm_backward_quant(
        dy, 0 * ones, ones[:1], ones, scale, dst_type=format.dst_type, **options
    )
    return codes.cpu()


def decode(codes, format, device):
    return functional.dequantize(codes.to(device), 1.0, src_type=format.dst_type).cpu()


def neighbours(numbers):
    return torch.cat([numbers.nextafter(numbers + side * torch.inf) for side in (-1, 1)])


def assert_same_values(first, second):
    torch.testing.assert_close(first.double(), second.double(), rtol=0, atol=0, equal_nan=True)


@each_format
def test_all_256_codes_decode(device, format):
    codes = ALL_BYTES.view(format.storage)
    assert_same_values(decode(codes, format, device), format.decode(codes))


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_ties_and_the_numbers_next_to_ties(device, format, dtype):
    def converted(numbers):
        return format.decode(encode(numbers.to(dtype), format, device))

    assert_same_values(converted(format.values), format.values)
    assert_same_values(converted(format.boundaries), format.round(format.boundaries))
    near = neighbours(format.boundaries.to(dtype))
    assert_same_values(converted(near), format.values[format.step_of(near)])


@each_format
def test_every_finite_bfloat16_number(device, format):
    numbers = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()
    numbers = numbers[numbers.isfinite()]
    assert_same_values(format.decode(encode(numbers, format, device)), format.round(numbers))


@each_format
@pytest.mark.parametrize("scale", [3.0, 41.0, 7 * 2.0**-100, 7 * 2.0**100])
def test_division_keeps_a_tie_a_tie(device, format, scale):
    codes = encode((format.boundaries * scale).float(), format, device, scale)
    assert_same_values(format.decode(codes), format.round(format.boundaries))


def test_offset_is_added_before_rounding(device):
    offset = torch.tensor([1], dtype=torch.int32, device=device)
    codes = encode([0.5, 1.5, 126.6, -129.0], INT8, device, offset_x=offset)
    assert codes.tolist() == [2, 2, 127, -128]


@pytest.mark.parametrize(
    ("format", "numbers", "lowest", "highest"),
    [
        (INT8, [128.6, 255, 256, 3e9], -128, 127),
        (HIFLOAT8, [40960, 49152, 1e5, 3e9], -32768, 32768),
        (E4M3, [465, 1000, 1e5, 3e9], -448, 448),
        (E5M2, [61440, 65536, 1e5, 3e9], -57344, 57344),
    ],
    ids=["int8", "hifloat8", "e4m3", "e5m2"],
)
@pytest.mark.parametrize("scale", [1.0, 1e-37], ids=["finite", "infinite"])
def test_overflow_saturates(device, format, numbers, lowest, highest, scale):
    both_signs = torch.tensor([numbers, [-number for number in numbers]]).flatten()
    converted = format.decode(encode(both_signs, format, device, scale))
    assert converted.tolist() == [highest] * 4 + [lowest] * 4


def test_int8_does_not_wrap_when_it_rounds_up(device):
    assert encode([127.5, 127.6], INT8, device).tolist() == [127, 127]


@each_format
@pytest.mark.parametrize("nan", [math.nan, -math.nan])
def test_nan(device, format, nan):
    codes = encode([nan] * 19, format, device)
    if format in (INT8, HIFLOAT8):
        assert not codes.any()
    else:
        assert codes.float().isnan().all()


def test_hifloat8_examples(device):
    examples = [
        (1, 0x08), (-1, 0x88), (1.0625, 0x09), (1.9375, 0x10), (0.5, 0x18), (4, 0x20), (0.1, 0x52),
        (15, 0x2F), (15.5, 0x40), (18, 0x41), (240, 0x60), (1000, 0x64), (2**-8, 0x70),
        (2**-16, 0x07), (1.5 * 2**-16, 0x7E), (2**-23, 0x01), (40960, 0x6E),
        (0.99 * 2**-23, 0x00), (-0.99 * 2**-23, 0x00), (-1e-30, 0x00), (-0.0, 0x00),
    ]  # fmt: skip
    numbers, codes = zip(*examples, strict=True)
    assert encode(numbers, HIFLOAT8, device).tolist() == list(codes)


def test_hifloat8_agrees_with_the_vendors_package(device):
    hifloat8 = pytest.importorskip("en_dtypes").hifloat8
    theirs = torch.from_numpy(ALL_BYTES.numpy().view(hifloat8).astype(np.float32))
    assert_same_values(decode(ALL_BYTES, HIFLOAT8, device), theirs)

    ties = HIFLOAT8.boundaries.float()
    numbers = torch.cat([theirs, ties, neighbours(ties)])
    numbers = numbers[(numbers.abs() >= 2**-23) & (numbers.abs() <= 32768)]
    their_codes = numbers.numpy().astype(hifloat8).view(np.uint8)
    assert encode(numbers, HIFLOAT8, device).tolist() == their_codes.tolist()


@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
def test_fp8_on_a_gpu_with_no_conversion_instruction(simulator, format):
    with simulator.using("a100"), simulator.record() as run:
        test_values_ties_and_the_numbers_next_to_ties("sim", format, torch.float32)
        test_every_finite_bfloat16_number("sim", format)
        test_nan("sim", format, math.nan)
    assert not [opcode for opcode in run.instructions if "satfinite" in opcode]
