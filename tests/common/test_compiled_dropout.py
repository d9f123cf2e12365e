"""A compiled backward pass sees forward's dropout mask, however little memory it may keep."""

import pytest
import torch

import torch_ext
from tests import cases
from tests.cases import attention, each, lstm
from tests.support.data import normal
from tests.support.observe import run_python
from torch_ext import functional

SAVING = [
    {"activation_memory_budget": 0.0},
    {"activation_memory_budget": 0.7},
    {"aggressive_recomputation": True},
]
OPS = cases.WITH_DROPOUT | {
    # These two have no option that would keep them from PyTorch's kernels.
    "plain_sdpa": lambda dtype: attention.sdpa(dtype, p=0.5),
    "dense_lstm": lambda dtype: lstm.functional_call(dtype, layers=2, p=0.5),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@each(OPS)
@pytest.mark.parametrize("settings", SAVING)
def test_gradients_are_those_of_eager_mode(device, op, settings):
    case = op(torch.float32)
    compiled = torch.compile(case.ours, backend="aot_eager_decomp_partition", fullgraph=True)
    with (
        torch_ext.use_kernels("auto"),
        torch._functorch.config.patch(settings),
        torch._inductor.config.patch(fallback_random=True),
    ):
        found = case.but(ours=compiled).run(case.place(device))
    with torch_ext.use_kernels("own"):
        torch.testing.assert_close(found, case.run(case.place(device)))


@pytest.mark.parametrize("settings", SAVING[:2])
def test_inductors_own_seeds_are_kept_too(device, settings):
    if device == "sim":
        pytest.skip("Inductor has no backend for the simulator")

    @torch.compile(fullgraph=True)
    def twice(query, key, value):
        for _ in range(2):
            value = functional.scaled_dot_product_attention(query.sin(), key, value, dropout_p=0.5)
        return value

    query, key, value, dy = (tensor.clone() for tensor in normal(4, 2, 2, 32, 8).to(device))
    with torch_ext.use_kernels("auto"), torch._functorch.config.patch(settings):
        out = twice(query, key, value.requires_grad_())
    (dv,) = torch.autograd.grad(out, value, dy)
    # The output is linear in the values.
    torch.testing.assert_close((out * dy).sum(), (value * dv).sum(), rtol=1e-3, atol=1e-3)


def test_a_stored_program_keeps_its_seeds_in_a_process_that_has_compiled_nothing(tmp_path):
    class Attend(torch.nn.Module):
        def forward(self, query, value):
            return functional.scaled_dot_product_attention(query.sin(), query, value, dropout_p=0.5)

    example = tuple(tensor.clone() for tensor in normal(2, 2, 2, 32, 8))
    torch.export.save(torch.export.export(Attend(), example), tmp_path / "attend.pt2")
    run = run_python(f"""
        import torch, torch_ext
        program = torch.export.load({str(tmp_path / "attend.pt2")!r}).module()
        query, value, dy = (torch.randn(2, 2, 32, 8) for _ in range(3))
        with torch._functorch.config.patch(activation_memory_budget=0.0):
            compiled = torch.compile(program, backend="aot_eager_decomp_partition")
            out = compiled(query, value.requires_grad_())
        (dv,) = torch.autograd.grad(out, value, dy)
        torch.testing.assert_close((out * dy).sum(), (value * dv).sum(), rtol=1e-3, atol=1e-3)
    """)
    assert run.returncode == 0, run.stderr
