"""The residual norms: dropout, a residual connection, and a layer norm or an RMSNorm."""

from functools import partial

from tests.cases.softmax_dropout import dropout, recover_mask
from tests.support.case import Case
from tests.support.data import normal
from torch_ext import functional

EPS = 0.05  # Large enough to be missed in 16 bits.


def layer_norm(dtype, batch=3, **options):
    return _case(functional.dropout_add_layer_norm, dtype, batch, ("weight", "bias"), **options)


def rms_norm(dtype, batch=3, **options):
    return _case(functional.dropout_add_rms_norm, dtype, batch, ("weight",), **options)


def _case(
    function,
    dtype,
    batch,
    weights,
    *,
    width=40,
    leading=None,
    residual_type=None,
    weight_type=None,
    absent=(),
    p=0.0,
    training=True,
    prenorm=False,
):
    shape = (*((batch, 5) if leading is None else leading), width)

    def reference(input, residual, weight=1, bias=0, keep=None):
        total = residual + dropout(input, keep, p)
        x = total - total.mean(-1, keepdim=True) if "bias" in weights else total
        out = (x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight + bias).to(x.dtype)
        return (out, total) if prenorm else out

    inputs = {
        "input": normal(*shape, dtype=dtype),
        "residual": 0.5 + normal(*shape, dtype=residual_type or dtype),
    }
    for name in weights:
        if name not in absent:
            inputs[name] = 1 + normal(width, dtype=weight_type or dtype, std=0.5)
    options = {"p": p, "eps": EPS, "training": training, "prenorm": prenorm}
    case = Case(partial(function, **options, **dict.fromkeys(absent)), reference, inputs, dtype)
    if p and training:
        # Every op has the same mask for one seed and shape.
        return case.but(recover_masks=lambda device: {"keep": recover_mask(shape, p, device)})
    return case
