"""RMSNorm, its quantised backward, and dequantisation."""

from dataclasses import dataclass
from functools import partial

import torch

from tests.support.case import Case, through_autograd
from tests.support.data import accumulation_type, normal
from tests.support.formats import INT8, Format
from tests.support.tolerance import assert_within_tolerance
from torch_ext import functional, raw
from torch_ext._tolerance import allowed_error

EPS = 0.05  # Large enough to be missed in 16 bits.


def reference(x, gamma, eps=EPS):
    rstd = (x.square().mean(_row_dims(gamma), keepdim=True) + eps).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd.detach().to(accumulation_type(x.dtype))


def backward_reference(dy, x, rstd, gamma):
    """The unrounded dx, and dgamma."""
    dy, x, gamma = (tensor.to(rstd.dtype) for tensor in (dy, x, gamma))
    r = rstd.reshape(x.shape[: x.dim() - gamma.dim()] + (1,) * gamma.dim())
    u, v = x * r, dy * gamma
    dx = (v - u * (u * v).mean(_row_dims(gamma), keepdim=True)) * r
    return dx, (dy * u).reshape(-1, *gamma.shape).sum(0)


def forward_with_rstd(dtype, batch=3, **sizes):
    ours = partial(functional.rms_norm_forward, eps=EPS)
    return Case(ours, reference, _inputs(dtype, batch, **sizes), dtype)


def functional_call(dtype, batch=3, **sizes):
    inputs = _inputs(dtype, batch, **sizes)
    row_shape = tuple(inputs["gamma"].shape)
    return Case(
        partial(functional.rms_norm, normalized_shape=row_shape, eps=EPS),
        lambda input, weight: reference(input, weight)[0],
        {"input": inputs["x"], "weight": inputs["gamma"]},
        dtype,
    )


def raw_pair(dtype, batch=3, **sizes):
    def step(x, gamma):
        y, rstd = raw.rms_norm_forward(x, gamma, EPS)

        def backward(dy, _):
            dx, dgamma = raw.rms_norm_backward(dy, x, rstd, gamma)
            return {"x": dx, "gamma": dgamma}

        return [y, rstd], backward

    return forward_with_rstd(dtype, batch, **sizes).but(ours=through_autograd(step))


@dataclass(frozen=True)
class QuantisedCase(Case):
    """A case whose first output is codes. There its reference gives the unrounded values."""

    format: Format = INT8

    def verify(self, results, device, *, same_types=True):
        exact, plain = self.references(device)
        codes, unrounded = results["output0"], exact["output0"]
        assert (codes.dtype, codes.shape) == (self.format.storage, unrounded.shape)

        # One step is allowed, only where fp32 arithmetic cannot tell the side of a boundary.
        reach = allowed_error(unrounded, plain["output0"], torch.float32)
        decoded = self.format.decode(codes)
        assert decoded.isfinite().all()
        step = self.format.step_of(decoded)
        wrong = (step - self.format.step_of(unrounded)).abs() > 1
        wrong |= step < self.format.step_of(unrounded - reach)
        wrong |= step > self.format.step_of(unrounded + reach)
        assert not wrong.any(), f"{unrounded[wrong]} became {decoded[wrong]}"

        rest = [name for name in exact if name != "output0"]
        assert [results[name].dtype for name in rest] == [self.dtype] * len(rest)
        picked = ({name: found[name] for name in rest} for found in (results, exact, plain))
        assert_within_tolerance(*picked, self.dtype)


def backward_quant(dtype, batch=3, *, format=INT8, div_mode=True, offset=True, **sizes):
    def quant_reference(scale_x, offset_x=None, **tensors):
        dx, dgamma = backward_reference(**tensors)
        scale = scale_x.to(dx.dtype).reshape(())
        scaled = dx * scale if div_mode is False else dx / scale
        return scaled if offset_x is None else scaled + offset_x.reshape(()), dgamma

    inputs = backward_inputs(dtype, batch, **sizes)
    inputs["scale_x"] = torch.tensor([37.0 if div_mode is False else 0.027])  # A few saturate.
    if offset:
        inputs["offset_x"] = torch.tensor([3], dtype=torch.int32)
    ours = partial(functional.rms_norm_backward_quant, div_mode=div_mode, dst_type=format.dst_type)
    return _quantised(ours, quant_reference, inputs, format)


def backward_quant_rowwise(dtype, batch=3, *, format=INT8, **sizes):
    def rowwise_reference(**tensors):
        dx, dgamma = backward_reference(**tensors)
        peak = dx.abs().amax(_row_dims(tensors["gamma"]), keepdim=True)
        scale = torch.where(peak == 0, 1, peak / format.values[-1].item())
        return dx / scale, dgamma, scale

    ours = partial(functional.rms_norm_backward_quant_rowwise, dst_type=format.dst_type)
    return _quantised(ours, rowwise_reference, backward_inputs(dtype, batch, **sizes), format)


def dequantize(dtype, batch=3, *, width=40, format=INT8, div_mode=True):
    """With a scale for each row."""

    def dequantize_reference(codes, scale, offset=0):
        shifted = format.decode(codes).to(scale.dtype) - offset
        values = shifted * scale if div_mode else shifted / scale
        return values if scale.dtype == torch.float64 else values.to(dtype)

    codes = torch.randint(256, (batch, 5, width), dtype=torch.uint8)
    codes[~(format.decode(codes.view(format.storage)).abs() < 500)] = 1  # Results must fit fp16.
    inputs = {
        "codes": codes.view(format.storage),
        "scale": (0.5 + torch.rand(batch, 5, 1)).to(accumulation_type(dtype)),
    }
    ours = partial(functional.dequantize, div_mode=div_mode, src_type=format.dst_type, dtype=dtype)
    return Case(ours, dequantize_reference, inputs, dtype, differentiable=False)


def backward_inputs(dtype, batch=3, **sizes):
    """dy, x, rstd and gamma. rstd must be used as given, so this one is not the true one."""
    inputs = _inputs(dtype, batch, **sizes)
    _, rstd = reference(**inputs)
    rstd *= 0.5 + 0.4 * torch.rand_like(rstd)
    return {"dy": normal(*inputs["x"].shape, dtype=dtype), "rstd": rstd, **inputs}


def _inputs(dtype, batch, *, width=40, leading=None, row_shape=None, gamma_type=None):
    leading = (batch, 5) if leading is None else leading
    row_shape = row_shape or (width,)
    return {
        "x": normal(*leading, *row_shape, dtype=dtype),
        "gamma": (1 + normal(*row_shape, dtype=torch.float64, std=0.5)).to(gamma_type or dtype),
    }


def _quantised(ours, quant_reference, inputs, format):
    dtype = inputs["rstd"].dtype
    return QuantisedCase(ours, quant_reference, inputs, dtype, differentiable=False, format=format)


def _row_dims(gamma):
    return tuple(range(-gamma.dim(), 0))
