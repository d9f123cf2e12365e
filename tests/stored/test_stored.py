"""What users stored with a release opens, whole, and gives the results that it gave then.

Commit 8c5d610 wrote `v1/`, with torch 2.11.0 and transformers 5.27.1. Never write it again.

    NAME.pt        a pickled module or patched model, in eval mode
    NAME.pt2       the same, from torch.export.save
    expected.pt    for each name: `inputs`, the first `output`, and `state`, its state_dict
    every_op*      a program that calls each op, as exported and after run_decompositions()
"""

import pickle
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_ext
from tests.support.observe import OpCalls, run_python
from tests.support.tolerance import assert_identical
from torch_ext import nn

V1 = Path(__file__).parent / "v1"
EXPECTED = torch.load(V1 / "expected.pt")
FROM_TRANSFORMERS = ["patched_llama", "patched_qwen3_moe"]
PROGRAMS = ["grouped_linear", "lstm", "patched_encoder", "rms_norm", "self_attn", "swiglu"]


def assert_same_output(module, name):
    with OpCalls("torch_ext") as seen:
        output = tree_leaves(module(*EXPECTED[name]["inputs"]))[0]
    torch.testing.assert_close(output, EXPECTED[name]["output"])
    assert seen.calls
    return output


def reference_to(module, name):
    """How pickle stores a function or a class."""
    return f"ctorch_ext.{module}\n{name}\n.".encode()


def unpickled(name):
    if name in FROM_TRANSFORMERS:
        pytest.importorskip("transformers", minversion="5.27")
    return torch.load(V1 / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_pickled_module(name):
    module = unpickled(name)
    assert_identical(module.state_dict(), EXPECTED[name]["state"])
    assert_same_output(module, name)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_keeps_its_gradients(name):
    module = torch.export.load(V1 / f"{name}.pt2").module()
    assert_identical(module.state_dict(), EXPECTED[name]["state"])
    output = assert_same_output(module, name)
    if parameters := dict(module.named_parameters()):
        eager = unpickled(name)
        output.square().sum().backward()
        assert_same_output(eager, name).square().sum().backward()
        expected = {name: parameter.grad for name, parameter in eager.named_parameters()}
        torch.testing.assert_close({name: p.grad for name, p in parameters.items()}, expected)


@pytest.mark.parametrize("name", ["every_op", "every_op_decomposed"])
def test_a_program_of_every_op(name):
    expected = torch.load(V1 / "every_op_expected.pt")
    module = torch.export.load(V1 / f"{name}.pt2").module()
    torch.testing.assert_close(module(*expected["inputs"]), expected["output"])


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("lstm", lambda old: nn.LSTM(8, old.hidden_size, 2, bidirectional=True)),
        ("attention", lambda old: nn.MultiheadAttention(8, old.num_heads)),
        ("self_attn", lambda old: nn.SelfMultiheadAttn(8, old.num_heads, 0, True, True)),
        ("encdec_attn", lambda old: nn.EncdecMultiheadAttn(8, old.num_heads)),
        ("rms_norm", lambda old: nn.RMSNorm(8, old.eps)),
        ("grouped_linear", lambda old: nn.GroupedLinear(2, 8, 4, bias=True)),
    ],
)
def test_a_state_dict_loads_into_a_new_module(name, build):
    module = build(unpickled(name)).eval()
    module.load_state_dict(EXPECTED[name]["state"])
    assert_same_output(module, name)


def test_pickles_open_in_a_process_that_has_not_imported_torch_ext():
    pytest.importorskip("transformers", minversion="5.27")
    run = run_python(f"""
        import pickle, torch
        from torch.utils._pytree import tree_leaves

        pickle.loads({reference_to("functional._swiglu", "swiglu")})
        for name, stored in reversed(torch.load({str(V1 / "expected.pt")!r}).items()):
            module = torch.load({str(V1)!r} + f"/{{name}}.pt", weights_only=False)
            torch.testing.assert_close(tree_leaves(module(*stored["inputs"]))[0], stored["output"])
    """)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("functional._attention", "scaled_dot_product_attention"),
        ("functional._grouped_matmul", "grouped_matmul grouped_matmul_add_"),
        ("functional._lstm", "lstm"),
        ("functional._rms_norm", "rms_norm rms_norm_forward dequantize"),
        ("functional._rms_norm", "rms_norm_backward_quant rms_norm_backward_quant_rowwise"),
        ("functional._softmax_dropout", "softmax_dropout"),
        ("functional._swiglu", "swiglu swiglu_packed"),
        ("raw._originals", "lstm_forward rms_norm_forward swiglu_forward npu_groupmatmul_add_fp32"),
        ("raw._apex_attention", "self_attn_forward mask_softmax_dropout_forward"),
    ],
)
def test_a_function_is_where_a_pickle_looks_for_it(module, names):
    """A user's module may hold one as an attribute."""
    public = getattr(torch_ext, module.partition(".")[0])
    for name in names.split():
        assert pickle.loads(reference_to(module, name)) is getattr(public, name)


def test_hifloat8_is_where_a_pickle_looks_for_it():
    assert pickle.loads(reference_to("_code_formats", "_Format"))(290) is torch_ext.hifloat8
