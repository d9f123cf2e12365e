"""An ONNX export takes each op's formula, and onnxruntime computes what our kernels do."""

import pytest
import torch

from tests.support.data import normal
from torch_ext import functional, nn

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


class EveryFamily(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.SelfMultiheadAttn(8, 2, include_norm_add=True, dropout=0.5)
        self.norm = nn.RMSNorm(8)
        self.experts = nn.GroupedLinear(2, 8, 16, bias=True)

    def forward(self, x, padding, group_ends):
        x = self.norm(self.block(x, None, None, key_padding_mask=padding)[0])
        x = functional.dropout_add_layer_norm(x.sin(), x, self.norm.weight, None)
        q = x.unflatten(2, (2, 4)).permute(1, 2, 0, 3)
        y = functional.scaled_dot_product_attention(
            q, q[:, :1], q[:, 1:], is_causal=True, enable_gqa=True, key_padding_mask=padding
        )
        rows = y.transpose(1, 2).reshape(-1, 8)
        packed, offsets = rows.unflatten(1, (2, 4)), torch.nn.functional.pad(group_ends, (1, 0))
        lengths = (offsets, offsets, rows.shape[0], rows.shape[0])
        rows = functional.varlen_attn(packed, packed, packed, *lengths, window_size=(3, 1)).flatten(
            1
        )
        gated = functional.swiglu_packed(self.experts(rows, group_ends, allow_trailing=True))
        return (functional.softmax_dropout(gated, p=0.5, training=self.training),)


def inputs_of(length, batch):
    """The first sequence is all padding."""
    padding = torch.arange(length) >= 2 * torch.arange(batch)[:, None]
    return normal(length, batch, 8), padding, torch.tensor([length + 1, length * batch - 2])


def assert_runs_alike(program, model, inputs):
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    found = [torch.from_numpy(result) for result in session.run(None, feed)]
    torch.testing.assert_close(found, list(model(*inputs)))


@pytest.mark.parametrize("is_exported_first", [False, True])
def test_other_sizes_than_the_exports(is_exported_first):
    model, size = EveryFamily().eval(), torch.export.Dim.DYNAMIC
    example = {"args": inputs_of(5, 3), "dynamic_shapes": ({0: size, 1: size},) * 2 + (None,)}
    if is_exported_first:
        program = torch.onnx.export(torch.export.export(model, **example), verbose=False)
    else:
        program = torch.onnx.export(model, **example, verbose=False)
    assert_runs_alike(program, model, inputs_of(7, 4))


class Dropping(torch.nn.Module):
    def forward(self, x):
        return functional.softmax_dropout(x, p=0.5)


def test_dropout_is_onnxs_own():
    program = torch.onnx.export(Dropping().eval(), (normal(2, 3),), verbose=False)
    assert "Dropout" in {node.op_type for node in program.model_proto.graph.node}


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, bidirectional=True)

    def forward(self, x, lengths=None):
        output, state = self.lstm(x, lengths=lengths)
        return output, *state


@pytest.mark.parametrize("has_lengths", [False, True])
def test_an_lstm_is_onnxs_own_unless_it_has_lengths(has_lengths):
    def inputs(*lengths):
        return (normal(2, 3, 4), torch.tensor(lengths))[: 1 + has_lengths]

    model = Tagger().eval()
    program = torch.onnx.export(model, inputs(2, 2, 1), verbose=False)
    assert ("LSTM" in {node.op_type for node in program.model_proto.graph.node}) != has_lengths
    assert_runs_alike(program, model, inputs(0, 1, 2))
