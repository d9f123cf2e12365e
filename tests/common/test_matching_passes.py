"""A backward pass belongs to its forward pass: it gives that pass's gradient, or an error."""

import re

import pytest
import torch

from tests.cases import attention, lstm, softmax_dropout
from tests.support.data import normal
from tests.support.errors import refused
from tests.support.observe import run_python
from tests.support.tolerance import assert_identical, same_bits
from torch_ext import functional, raw, use_kernels

LENGTHS = [2, 4, 1]  # of 4 steps


def lstm_passes(device, forward, backward, on_host=False):
    """Each pass gets its own `(lengths, dropout_prob)`. Returns the input's gradient."""
    input, h_0, c_0, *_ = (tensors := lstm.raw_pair(torch.float32, layers=2).place(device)).values()
    weights = [tensors[name] for name in lstm.paddle_order(tensors) if "_l" in name]

    def given(lengths):
        if lengths is not None and not on_host:
            lengths = torch.tensor(lengths, dtype=torch.int32).to(device)
        return input, (h_0, c_0), weights, lengths

    out, state, reserve = raw.lstm_forward(*given(forward[0]), 2, False, forward[1])
    return raw.lstm_backward(*given(backward[0]), out, reserve, out, state, 2, False, backward[1])[
        0
    ]


def test_lstm_backward_needs_the_dropout_prob(device):
    with refused("dropout_prob", "forward", 0):
        lstm_passes(device, (None, 0.5), (None, 0.0))


MISMATCHES = {
    "other rate": ((None, 0.5), (None, 0.25), ["dropout_prob", 0.5, 0.25]),
    "no lengths": ((LENGTHS, 0.0), (None, 0.0), ["sequence_length", "None", 2, 4]),
    "new lengths": ((None, 0.5), (LENGTHS, 0.5), ["sequence_length", 4, 2]),
    "other order": ((LENGTHS, 0.0), ([2, 1, 4], 0.0), ["sequence_length", "sequence 1", 4, 1]),
}


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_lstm_backward_refuses_other_arguments(device, mismatch):
    forward, backward, mentions = MISMATCHES[mismatch]
    if device != "cuda":
        with refused(*(mentions if device == "cpu" else mentions[:1])):
            lstm_passes(device, forward, backward)
        return
    # A device-side assertion ends the CUDA context.
    run = run_python(f"""
        import torch
        from tests.common.test_matching_passes import lstm_passes
        lstm_passes("cuda", {forward}, {backward})
        torch.cuda.synchronize()
    """)
    assert run.returncode != 0
    assert re.search(f"{mentions[0]} must be the same", run.stdout + run.stderr)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ((LENGTHS, 0.1), (LENGTHS, torch.tensor(0.1))),
        ((None, 0.0), ([4, 4, 4], 0.0)),
        (([4, 4, 4], 0.0), (None, 0.0)),
    ],
)
def test_lstm_backward_takes_the_same_arguments_in_another_form(device, forward, backward, on_host):
    torch.manual_seed(0)
    expected = lstm_passes(device, forward, forward)
    torch.manual_seed(0)
    torch.testing.assert_close(
        lstm_passes(device, forward, backward, on_host).cpu(), expected.cpu()
    )


def offloaded(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).to(tensor.device)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("p", [0.25, 1.0])
def test_softmax_backward_after_an_eval_forward_is_not_scaled(device, additive, p):
    scores, dout = normal(4, 5, 43).requires_grad_(), normal(4, 5, 43)
    scores.softmax(-1).backward(dout)
    options = {"heads": 2, "p": p, "additive": additive}
    _, M, P = softmax_dropout.raw_forward(scores.to(device), None, training=False, **options)
    dinput = softmax_dropout.raw_backward(dout.to(device), P, offloaded(M), None, **options)
    torch.testing.assert_close(dinput.cpu(), scores.grad)


def test_softmax_backward_is_scaled_after_a_training_pass_that_dropped_nothing(device):
    input, dout = torch.zeros(1, 1, 2, device=device), torch.tensor([[[4.0, 0.0]]]).to(device)
    options = {"heads": 1, "p": 0.5, "additive": False}
    passes = (softmax_dropout.raw_forward(input, None, **options) for _ in range(100))
    _, M, P = next(results for results in passes if results[1].all())
    dinput = softmax_dropout.raw_backward(dout, P, M, None, **options)
    assert same_bits(dinput, torch.tensor([[[2.0, -2.0]]]))


@pytest.mark.parametrize("variant", attention.SIGNATURES)
def test_attention_backward_after_an_eval_forward_is_not_scaled(device, variant):
    case = attention.raw_pair(torch.float32, variant=variant)
    given = {name: tensor.to(device) for name, tensor in case.inputs.items()}
    saved = attention.raw_forward(variant, given, p=0.25, training=False)
    saved |= {name: offloaded(saved[name]) for name in {"M", "M2"} & saved.keys()}
    dout = normal(*saved["out"].shape).to(device)
    assert_identical(
        attention.raw_backward(variant, dout, saved, p=0.25),
        attention.raw_backward(variant, dout, attention.raw_forward(variant, given), p=0.0),
    )


def test_attention_backward_refuses_the_masks_of_two_passes():
    variant = "self_attn_norm_add"
    given = attention.raw_pair(torch.float32, variant=variant).inputs
    saved = attention.raw_forward(variant, given, p=0.25)
    saved["M2"] = attention.raw_forward(variant, given, p=0.25, training=False)["M2"]
    with refused("M", "M2"):
        attention.raw_backward(variant, saved["out"], saved, p=0.25)


def assert_values_gradient_is_right(device, dtype, queries, keys, between=lambda: None):
    """Scores of about 1e8, whose last bit is worth 8: rows are one-hot, and dV is exact."""
    q, k = (normal(1, 4, length, 64, std=1e4).to(dtype) for length in (queries, keys))
    v, dout = normal(1, 4, keys, 64).to(dtype), normal(1, 4, queries, 64).to(dtype)
    expected = (q.double() @ k.double().mT / 8).softmax(-1).mT @ dout.double()
    bias = torch.zeros(1, 1, queries, 1 if device != "cpu" else keys)
    leaves = [tensor.to(device).requires_grad_() for tensor in (q, k, v, bias)]
    out = functional.scaled_dot_product_attention(*leaves)
    between()
    gradients = torch.autograd.grad(out, leaves, dout.to(device))
    assert all(gradient.isfinite().all() for gradient in gradients)
    torch.testing.assert_close(gradients[2].cpu(), expected.to(dtype))


@pytest.mark.parametrize("kernels", ["auto", "own"])
@pytest.mark.parametrize("threads", [(2, 2), (1, 4), (4, 1)])
def test_attention_with_huge_scores_in_other_blocks(kernels, threads):
    """The threads decide on the blocks, and so does a bias that needs a gradient."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads[0])
    try:
        with use_kernels(kernels):
            assert_values_gradient_is_right(
                "cpu", torch.float32, 129, 512, lambda: torch.set_num_threads(threads[1])
            )
    finally:
        torch.set_num_threads(before)


def test_attention_with_huge_scores_fused_forward_and_general_backward(
    tensor_core_device, monkeypatch, capfd
):
    monkeypatch.setenv("TORCH_EXT_LOG", "1")
    assert_values_gradient_is_right(tensor_core_device, torch.bfloat16, 17, 64)
    forward, backward = capfd.readouterr().err.splitlines()
    assert "general" not in forward
    assert "general" in backward
