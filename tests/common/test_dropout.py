"""What holds for every dropout mask."""

import struct
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import cases
from tests.cases import attention, each, lstm, softmax_dropout
from tests.support.data import each_float_type
from tests.support.errors import refused
from tests.support.observe import saved_for_backward
from tests.support.tolerance import same_bits
from torch_ext import functional

RAW = cases.only("raw_softmax_dropout", "raw_self_additive", "raw_encdec_norm_add", "raw_lstm")
DROPPING = cases.WITH_DROPOUT | RAW


class FixedKeys(TorchDispatchMode):
    """Answers each `randint` with the same numbers on every device, and notes where it was."""

    def __init__(self):
        super().__init__()
        self.devices = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket is not torch.ops.aten.randint:
            return result
        self.devices.append(result.device.type)
        keys = -0x1234_5678_9ABC_DEF1 + 0x0FED_CBA9_8765 * torch.arange(result.numel())
        return result.copy_(keys.view(result.shape))


def first_output(case, device):
    return tree_leaves(case.call(device))[0].cpu()


def correlation(first, second):
    return torch.corrcoef(torch.stack([first.flatten(), second.flatten()]).double())[0, 1].item()


@each(DROPPING)
def test_seed_decides_the_mask_and_each_call_draws_anew(device, op):
    case = op(torch.float32)
    torch.manual_seed(1)
    first, second = first_output(case, device), first_output(case, device)
    torch.manual_seed(1)
    assert same_bits(first_output(case, device), first)
    assert not same_bits(second, first)


@each(DROPPING)
def test_one_key_gives_one_mask_on_every_device(accelerator, op):
    case = op(torch.float32)
    outputs = []
    for device in ("cpu", accelerator):
        with FixedKeys() as keys:
            outputs.append(first_output(case, device))
        assert set(keys.devices) == {device}
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.499, 0.501, 0.999])
def test_long_masks_agree_between_devices(accelerator, p):
    with FixedKeys():
        masks = [softmax_dropout.recover_mask((9, 16385), p, on) for on in ("cpu", accelerator)]
    assert torch.equal(*masks)


def test_the_generator_is_philox_with_7_rounds(device):
    """Random123's known answer for the key 0 and the counter 0, read one threshold at a time."""
    expected = struct.pack("<4I", 0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48)
    scores, seed = torch.zeros(16, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    kept = [
        torch.ops.torch_ext.softmax_dropout(scores, None, seed, threshold / 256, 1.0, False) != 0
        for threshold in range(1, 256)
    ]
    assert sum(kept).tolist() == list(expected)


@each(DROPPING)
def test_no_key_is_drawn_at_p_zero(device, op):
    case = op(torch.float32, p=0.0)
    with FixedKeys() as keys:
        case.call(device)
    assert keys.devices == []


@each(cases.only("softmax_dropout", "self_attention", "lstm"))
def test_no_key_is_drawn_in_eval_mode(device, op):
    case = op(torch.float32, training=False)
    with FixedKeys() as keys:
        case.call(device)
    assert keys.devices == []


@each(DROPPING)
@each_float_type
def test_p_one_drops_everything(device, op, dtype):
    case = op(dtype, p=1.0)
    nothing = dict.fromkeys(["M", "M2"] if {"x", "xq"} & case.inputs.keys() else ["keep"], 0)
    case.but(recover_masks=lambda device: nothing).check(device)


@each(DROPPING)
@pytest.mark.parametrize("p", [-0.25, 1.5, torch.nan])
def test_p_must_be_a_probability(device, op, p):
    with refused(r"p|dropout\w*", p):
        op(torch.float32, p=p).call(device)


@pytest.mark.parametrize("p", [0.1, 0.0007])
def test_drop_rate_is_within_1e_4(device, p):
    if device == "sim":
        pytest.skip("too many elements to simulate; its masks are compared with the CPU's")
    # Enough that 1e-4 is four standard deviations.
    calls = int(p * (1 - p) * (4 / 1e-4) ** 2 / 2**20) + 1
    scores = torch.zeros(1024, 1024, device=device)
    kept = sum(functional.softmax_dropout(scores, p=p).count_nonzero() for _ in range(calls))
    assert 1 - kept.item() / (calls * 2**20) == pytest.approx(p, abs=1e-4)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_positions_are_independent(device, p):
    keep = softmax_dropout.recover_mask((4, 128, 512), p, device)
    sigma = (p * (1 - p) / 512) ** 0.5
    for rates in (keep.view(512, 512).double().mean(dim) for dim in (0, 1)):
        assert (rates - (1 - p)).abs().max() < 5 * sigma
    for dim, shifts in enumerate([(1,), (1, 2, 8, 16, 64), (1, 2, 4, 8, 16, 32, 128)]):
        for shift in shifts:
            assert abs(correlation(keep, keep.roll(shift, dim))) < 5 / 512, (dim, shift)


def test_residual_mask_is_independent_and_has_the_same_rate(device):
    sizes = {"variant": "self_attn_norm_add", "heads": 1, "head_size": 64, "queries": 64}
    masks = attention.raw_pair(torch.float32, 4, p=0.25, **sizes).recover_masks(device)
    assert masks["M2"].float().mean().item() == pytest.approx(0.75, abs=0.02)
    for aligned in (masks["M2"], masks["M2"].transpose(0, 1)):
        assert abs(correlation(masks["M"], aligned)) < 5 / 128


@pytest.mark.parametrize(
    "op",
    [
        softmax_dropout.functional_call,
        attention.sdpa,
        partial(attention.module, norm_add=True),
        partial(lstm.functional_call, layers=2),
    ],
    ids=["softmax_dropout", "sdpa", "block", "lstm"],
)
def test_autograd_saves_a_key_and_no_mask(device, op):
    def saved_bytes(p):
        return sum(tensor.nbytes for tensor in saved_for_backward(op(torch.float32, p=p), device))

    assert saved_bytes(0.5) - saved_bytes(0.0) <= 16
