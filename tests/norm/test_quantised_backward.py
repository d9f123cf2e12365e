"""The quantised RMSNorm backward, and dequantisation. test_formats.py has the exact conversions."""

from functools import partial

import pytest
import torch

import torch_ext
from tests.cases import rms_norm
from tests.support.data import (
    FLOAT_TYPES,
    MANY_ROWS,
    ROW_WIDTHS,
    each_float_type,
    each_half_type,
    normal,
)
from tests.support.errors import refused
from tests.support.formats import E4M3, E5M2, HIFLOAT8, INT8, each_format
from tests.support.tolerance import assert_identical
from torch_ext import functional, raw

each_scaling = pytest.mark.parametrize(
    "op", [rms_norm.backward_quant, rms_norm.backward_quant_rowwise]
)


@each_scaling
@each_format
@each_float_type
def test_every_format_from_every_type(device, op, format, dtype):
    op(dtype, width=43, format=format).check(device)


@each_scaling
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", ROW_WIDTHS)
def test_rows_of_any_width(device, op, dtype, width):
    op(dtype, 1, width=width).check(device)


@each_scaling
@pytest.mark.parametrize(("rows", "width"), MANY_ROWS)
def test_many_rows(device, op, rows, width):
    format = HIFLOAT8 if rows * width < 2**18 else E5M2  # HiFloat8 is slow to simulate.
    op(torch.float16, leading=(rows,), width=width, format=format).check(device)


@each_scaling
@pytest.mark.parametrize(("leading", "row_shape"), [((), (43,)), ((), (3, 5)), ((7,), (2, 3, 5))])
@pytest.mark.parametrize("trailing_ones", [True, False])
def test_shapes_of_gamma_and_rstd(device, op, leading, row_shape, trailing_ones):
    case = op(torch.float32, leading=leading, row_shape=row_shape)
    if not trailing_ones:
        case = case.with_inputs(rstd=case.inputs["rstd"].view(leading))
    case.check(device)


@each_scaling
@each_half_type
def test_fp32_gamma(device, op, dtype):
    op(dtype, gamma_type=torch.float32).check(device)


@each_format
@pytest.mark.parametrize("div_mode", [True, None, False])
@pytest.mark.parametrize("offset", [True, False])
def test_div_mode_and_offset(device, format, div_mode, offset):
    case = rms_norm.backward_quant(torch.float16, format=format, div_mode=div_mode, offset=offset)
    case.check(device)


@pytest.mark.parametrize("scale_type", FLOAT_TYPES)
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("on_host", [(), ("scale_x",), ("scale_x", "offset_x")])
def test_scale_is_any_one_element_tensor(device, scale_type, shape, on_host):
    case = rms_norm.backward_quant(torch.float32).but(on_host=on_host)
    case.with_inputs(scale_x=torch.full(shape, 0.046875, dtype=scale_type)).check(device)


@pytest.mark.parametrize("scale", [0.03125, 2])
def test_scale_may_be_a_python_number(device, scale):
    case = rms_norm.backward_quant(torch.float32).with_inputs(scale_x=torch.tensor([scale * 1.0]))
    case.but(ours=lambda scale_x, **rest: case.ours(scale_x=scale, **rest)).check(device)


@pytest.mark.parametrize(
    ("keywords", "format"),
    [
        ({}, INT8),
        ({"dst_type": None, "quant_mode": "static", "div_mode": None}, INT8),
        ({"dst_type": 1}, INT8),
        ({"dst_type": torch.int8}, INT8),
        ({"dst_type": 290}, HIFLOAT8),
        ({"dst_type": torch_ext.hifloat8}, HIFLOAT8),
        ({"dst_type": torch.float8_e4m3fn}, E4M3),
        ({"dst_type": torch.float8_e5m2}, E5M2),
    ],
    ids=str,
)
def test_raw_entry_point(device, keywords, format):
    case = rms_norm.backward_quant(torch.bfloat16, format=format)
    case.but(ours=partial(raw.npu_rms_norm_backward_quant, **keywords)).check(device)


@each_scaling
def test_int8_is_the_default(device, op):
    case = op(torch.float32)
    case.but(ours=case.ours.func).check(device)


@each_scaling
def test_results_carry_no_gradient(device, op):
    case = op(torch.float32)
    operands = case.place(device)
    for name in ("dy", "x", "gamma"):
        operands[name].requires_grad_()
    assert not any(result.requires_grad for result in case.ours(**operands))


@each_format
def test_nan_shows_in_dgamma_and_stays_in_its_row(device, format):
    case = rms_norm.backward_quant(torch.float32, leading=(3,), format=format)
    clean, _ = case.call(device)
    case.inputs["dy"][1, 7] = torch.nan
    codes, dgamma = case.call(device)
    assert dgamma.isnan().all()
    assert torch.equal(*(found.cpu().view(torch.uint8)[::2] for found in (codes, clean)))


@each_format
def test_row_of_zeros_has_scale_one(device, format):
    case = rms_norm.backward_quant_rowwise(torch.float16, leading=(3,), format=format)
    case.inputs["dy"][1] = 0
    results = case.check(device)
    assert results["output2"][1].item() == 1
    assert not format.decode(results["output0"])[1].any()


@each_format
def test_each_row_has_its_own_scale_and_reaches_the_largest_code(device, format):
    case = rms_norm.backward_quant_rowwise(torch.float32, leading=(5,), format=format)
    case.inputs["dy"] *= torch.tensor([1e-30, 1e-10, 1, 1e10, 1e30])[:, None]
    results = case.check(device)
    assert (format.decode(results["output0"]).abs().amax(-1) == format.values[-1]).all()
    exact = case.references(device)[0]["output2"]
    torch.testing.assert_close(results["output2"], exact.float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["dy", "x"])
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("width", [43, 1100])
def test_non_finite_row_gets_a_non_finite_scale(device, name, junk, width):
    case = rms_norm.backward_quant_rowwise(torch.float16, leading=(3,), width=width)
    case.inputs[name][1, -1] = junk
    assert case.call(device)[2].isfinite().flatten().tolist() == [True, False, True]


@each_scaling
@each_format
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_non_finite_gamma_shows_in_dgamma(device, op, format, junk):
    case = op(torch.bfloat16, format=format)
    case.inputs["gamma"][3] = junk
    assert case.call(device)[1].isnan().all()


@each_scaling
@each_float_type
@pytest.mark.parametrize("width", [43, 1024, 17001])
@pytest.mark.parametrize("row", [0, 8])
def test_one_value_that_overflows_shows_in_its_column_of_dgamma(device, op, dtype, width, row):
    """Every input and every sum is finite."""
    case = op(dtype, leading=(9,), width=width)
    inputs, column = case.inputs, width - 2
    inputs["x"][row], inputs["dy"][row] = 0, 0
    inputs["dy"][row, column], inputs["gamma"][column] = 4, 1
    inputs["rstd"][row] = torch.finfo(inputs["rstd"].dtype).max
    assert (~case.call(device)[1].isfinite()).nonzero().flatten().tolist() == [column]


@each_format
@each_float_type
@pytest.mark.parametrize("div_mode", [True, False])
def test_dequantize(device, format, dtype, div_mode):
    case = rms_norm.dequantize(dtype, 9, width=43, format=format, div_mode=div_mode)
    case.with_inputs(offset=torch.tensor([3], dtype=torch.int32)).check(device)


@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 1), (3, 5, 1)])
def test_dequantize_broadcasts_its_scale(device, shape):
    rms_norm.dequantize(torch.float32).with_inputs(scale=0.5 + torch.rand(shape)).check(device)


@pytest.mark.parametrize("format", [INT8, E4M3, E5M2], ids=str)
def test_dequantize_infers_the_format_and_gives_fp32(device, format):
    rms_norm.dequantize(torch.float32, format=format).but(ours=functional.dequantize).check(device)


@pytest.mark.parametrize("div_mode", [True, False])
def test_dequantize_undoes_the_static_form(device, div_mode):
    inputs = rms_norm.backward_inputs(torch.float32)
    placed = {name: tensor.to(device) for name, tensor in inputs.items()}
    step, offset = 0.125, torch.tensor([-5], dtype=torch.int32, device=device)
    scale = step if div_mode else 1 / step
    codes, _ = functional.rms_norm_backward_quant(
        **placed, scale_x=scale, offset_x=offset, div_mode=div_mode
    )
    restored = functional.dequantize(codes, scale, offset, div_mode=div_mode).cpu()
    assert (restored - rms_norm.backward_reference(**inputs)[0]).abs().max() <= 0.501 * step


def test_no_rows_give_zeros_for_dgamma(device):
    _, dgamma = rms_norm.backward_quant(torch.float16, 0).call(device)
    assert_identical({"dgamma": dgamma}, {"dgamma": torch.zeros(40)})


@pytest.mark.parametrize("scale", [0.0, -1.5, torch.inf, torch.nan])
@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_scale_on_the_host_must_be_positive_and_finite(device, scale, wrap):
    case = rms_norm.backward_quant(torch.float32)
    with refused("scale_x", "positive", f"{scale:g}"):
        case.ours(**case.place(device) | {"scale_x": wrap(scale)})


@pytest.mark.parametrize(
    ("keywords", "mentions"),
    [
        ({"quant_mode": "dynamic"}, ["quant_mode", "static", "dynamic"]),
        ({"dst_type": torch.int16}, ["dst_type", torch.int16]),
        ({"dst_type": torch.uint8}, ["dst_type", torch.uint8]),
        ({"dst_type": 291}, ["dst_type", 291]),
    ],
    ids=str,
)
def test_unknown_options_are_refused(device, keywords, mentions):
    operands = rms_norm.backward_quant(torch.float32).place(device)
    with refused(*mentions):
        raw.npu_rms_norm_backward_quant(**operands, **keywords)


@each_scaling
def test_rstd_must_be_fp32(device, op):
    case = op(torch.float16)
    with refused("rstd", torch.float32, torch.float16):
        case.with_inputs(rstd=case.inputs["rstd"].half()).call(device)


def test_dequantize_needs_a_format_that_fits_the_codes(device):
    codes = torch.zeros(4, dtype=torch.uint8, device=device)
    with refused("src_type", torch.uint8):
        functional.dequantize(codes, 1.0)
    with refused("src_type|codes", torch.int8):
        functional.dequantize(codes.view(torch.int8), 1.0, src_type=torch_ext.hifloat8)
    with refused("codes", torch.float32):
        functional.dequantize(normal(4).to(device), 1.0)
    with refused("dtype", torch.int32):
        functional.dequantize(codes.view(torch.int8), 1.0, dtype=torch.int32)
