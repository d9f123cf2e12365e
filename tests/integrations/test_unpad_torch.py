"""`patch(model, unpad=True)` on torch.nn.TransformerEncoder."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import torch_ext
from tests.support.data import normal
from tests.support.models import gradients, loss_curve, with_patched_copy
from tests.support.observe import OpCalls

LENGTH, WIDTH = 7, 16
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
PADDING = torch.tensor([[0, 0, 0, 0, 0, 0, 0], [0, 0, 1, 0, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0]]).bool()


def encoders(batch_first=True, **options):
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0, batch_first=batch_first, **options)
    encoder = torch.nn.TransformerEncoder(layer, 2, torch.nn.LayerNorm(WIDTH), False).double()
    for parameter in encoder.parameters():
        parameter.detach().normal_(std=0.3)
    plain, patched, report = with_patched_copy(encoder, unpad=True)
    assert report.unpadded == [""]
    return plain, patched


def as_bias(mask):
    return torch.zeros(mask.shape, dtype=torch.float64).masked_fill(mask, -torch.inf)


def tokens():
    return normal(3, LENGTH, WIDTH, dtype=torch.float64)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "masks",
    [
        (None, PADDING),
        (None, as_bias(PADDING)),
        (FUTURE, PADDING, True),
        (as_bias(FUTURE), as_bias(PADDING)),
    ],
    ids=["bool", "float", "causal hint", "causal mask"],
)
def test_real_tokens_keep_their_results_and_padding_is_zero(device, batch_first, norm_first, masks):
    plain, patched = encoders(batch_first, norm_first=norm_first)
    x, batch = tokens(), 0 if batch_first else 1
    expected = plain(x.transpose(0, batch), *masks).transpose(0, batch) * ~PADDING[..., None]
    masks = [each.to(device) if isinstance(each, torch.Tensor) else each for each in masks]
    with OpCalls("torch_ext") as seen:
        found = patched.to(device)(x.to(device).transpose(0, batch), *masks).transpose(0, batch)
    assert [len(args[0]) for op, args, _ in seen.calls if "varlen" in op.__name__] == [15, 15]
    torch.testing.assert_close(found.cpu(), expected)
    torch.testing.assert_close(
        gradients(patched, found.sin().sum()), gradients(plain, expected.sin().sum())
    )


@pytest.mark.parametrize(
    "masks",
    [(FUTURE.T, PADDING), (None, PADDING * -3.0), (None, None), (None, PADDING & False)],
    ids=["another mask", "a bias", "no padding", "a full batch"],
)
def test_other_calls_run_padded(masks):
    plain, patched = encoders()
    x = tokens()
    masks = [
        each.double() if each is not None and each.is_floating_point() else each for each in masks
    ]
    torch.testing.assert_close(patched(x, *masks), plain(x, *masks))


@torch.no_grad()
def test_inference():
    plain, patched = (model.eval() for model in encoders())
    x = tokens()
    torch.testing.assert_close(
        patched(x, None, PADDING), plain(x, None, PADDING) * ~PADDING[..., None]
    )


def test_the_loss_curve_is_the_padded_models():
    x, target = tokens(), tokens()
    curves = [
        loss_curve(model, lambda m, _: (m(x, None, PADDING) - target)[~PADDING].square().mean())
        for model in encoders()
    ]
    assert curves[0][-1] < 0.75 * curves[0][0]
    torch.testing.assert_close(*curves)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_new_count_of_tokens_compiles_nothing_new(fullgraph):
    torch.compiler.reset()
    plain, patched = encoders()
    counter, frames, x = CompileCounter(), [], tokens()
    compiled = torch.compile(patched, backend=counter, fullgraph=fullgraph)
    for padding in (PADDING, ~PADDING, PADDING & False):
        expected = plain(x, None, padding) * ~padding[..., None]
        torch.testing.assert_close(compiled(x, None, padding), expected)
        frames.append(counter.frame_count)
    assert frames == frames[:1] * 3


def test_an_encoder_with_another_kind_of_layer_is_reported():
    class Layer(torch.nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return x.roll(1, 0)

    encoder = torch.nn.TransformerEncoder(Layer(WIDTH, 2), 1, enable_nested_tensor=False)
    report = torch_ext.patch(encoder, unpad=True)
    assert report.unpadded == []
    assert report.skipped == {
        "": "it stays padded, as a layer has code of its own",
        "layers.0": "Layer overrides _ff_block",
    }
