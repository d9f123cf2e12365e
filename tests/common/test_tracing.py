"""Meta kernels, fake tensors, torch.compile and torch.export."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests import cases
from tests.cases import each
from tests.support.data import half_and_single, normal
from tests.support.layouts import column_major, contiguous, sliced
from tests.support.observe import OpCalls
from tests.support.tolerance import assert_identical
from torch_ext import functional, nn

TRACEABLE = cases.WITH_AUTOGRAD | cases.FORWARD_ONLY


def backend_calls(case, device, layout=contiguous):
    operands = case.place(device, layout)
    with OpCalls("torch_ext") as seen:
        case.step(operands)
    assert seen.calls
    return tree_map_only(torch.Tensor, torch.Tensor.detach, seen.calls)


def descriptions(results):
    tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@each(TRACEABLE)
@half_and_single
@pytest.mark.parametrize("layout", [contiguous, sliced, column_major])
def test_meta_kernels_give_the_real_shapes_strides_and_types(device, op, dtype, layout):
    for call, args, kwargs in backend_calls(op(dtype), device, layout):
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
        real, meta = call(*args, **kwargs), call(*meta_args, **meta_kwargs)
        assert descriptions(meta) == descriptions(real), call


@each(TRACEABLE)
def test_schemas_and_fake_tensors_pass_opcheck(op):
    for call, args, kwargs in backend_calls(op(torch.float32), "cpu"):
        checks = torch.library.opcheck(
            call, args, kwargs, test_utils=("test_schema", "test_faketensor")
        )
        assert set(checks.values()) == {"SUCCESS"}


@each(TRACEABLE)
def test_one_compiled_graph_serves_every_batch_size(op):
    torch.compiler.reset()
    compiled = torch.compile(
        op(torch.float32).ours, backend="aot_eager", fullgraph=True, dynamic=True
    )
    # Sizes that no other dimension has, or the two would be tied.
    for batch, stance in [(11, "default"), (13, "fail_on_recompile")]:
        case = op(torch.float32, batch)
        eager = case.run(case.place("cpu"))
        with torch.compiler.set_stance(stance):
            assert_identical(case.but(ours=compiled).run(case.place("cpu")), eager)


def test_compiled_calls_on_one_input_get_different_masks():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(scores):
        return [functional.softmax_dropout(scores, p=0.5) for _ in range(2)]

    assert not torch.equal(*twice(normal(4, 64).requires_grad_()))


def test_compiled_call_takes_one_tensor_twice():
    def squared(x):
        return functional.swiglu(x, gate=x)

    x = normal(4, 8).requires_grad_()
    calls = (squared, torch.compile(squared, backend="aot_eager", fullgraph=True))
    assert torch.equal(*(torch.autograd.grad(call(x).sum(), x)[0] for call in calls))


class EveryFamily(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.SelfMultiheadAttn(8, 2, include_norm_add=True)
        self.lstm = nn.LSTM(8, 8)
        self.norm = nn.RMSNorm(8)
        self.experts = nn.GroupedLinear(2, 8, 16)

    def forward(self, x, group_ends):
        x = self.norm(self.lstm(self.attention(x, None, None)[0])[0])
        gated = functional.swiglu_packed(self.experts(x.flatten(0, 1), group_ends))
        return functional.softmax_dropout(gated)


def test_exported_model_keeps_its_gradients():
    model, inputs = EveryFamily(), (normal(4, 3, 8), torch.tensor([5, 12]))

    def gradients(module):
        names, parameters = zip(*module.named_parameters(), strict=True)
        loss = module(*inputs).square().sum()
        return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))

    assert_identical(gradients(torch.export.export(model, inputs).module()), gradients(model))
