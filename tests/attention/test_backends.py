"""Attention under default settings: what goes to PyTorch, and that it keeps the op's promises.

`Case.check` also runs every other attention case through the translation to PyTorch's function.
"""

import math
import re
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import torch_ext
from tests.cases.attention import module, sdpa
from tests.support import backends
from tests.support.data import additive_mask, hiding_mask, normal
from tests.support.errors import refused
from tests.support.observe import OpCalls
from tests.support.tolerance import same_bits
from torch_ext import nn
from torch_ext.functional import scaled_dot_product_attention as attend

FP16, FP32 = torch.float16, torch.float32
stock = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _auto():
    with torch_ext.use_kernels("auto"):
        yield


def pytorch_takes(case, device):
    """Checks the case on each backend, and says whether PyTorch's is one."""
    case.check(device)
    with backends.choosing(pytorch=True) as calls:
        case.ours(**case.arguments(case.place(device)))
    return bool(calls)


def drop_in(dtype, cross=False, masks=(), is_causal=False, **options):
    """Our MultiheadAttention packs its weights otherwise than Apex's modules do."""
    case = module(dtype, bias=True)
    batch, queries = (5, 3) if options.get("batch_first") else (3, 5)
    keys = 7 if cross else queries
    given = {"memory": normal(keys, batch, 16, dtype=dtype)} if cross else {}
    if "padding" in masks:
        given["key_padding_mask"] = normal(batch, keys, dtype=dtype)
    if "by_head" in masks:
        given["attn_mask"] = normal(2 * batch, queries, keys, dtype=dtype)

    def run(home, x, Wqkv, Wo, bqkv, bo, memory=None, **keywords):
        layer = home.MultiheadAttention(16, 2, device="meta", **options)
        weights = {"in_proj_weight": Wqkv, "in_proj_bias": bqkv}
        weights |= {"out_proj.weight": Wo, "out_proj.bias": bo}
        if is_causal:
            later = torch.ones(queries, keys, dtype=torch.bool).triu(1)
            keywords |= {"is_causal": True} if home is nn else {"attn_mask": later}
        sources = (x, x, x) if memory is None else (x, memory, memory)
        keywords["need_weights"] = home is not nn
        return torch.func.functional_call(layer, weights, sources, keywords)[0]

    case = case.with_inputs(**given).but(constants=("key_padding_mask",))
    return case.but(ours=partial(run, nn), reference=partial(run, torch.nn))


def rescaled(dtype):
    """Apex's modules scale their scores by the attribute `scaling`."""
    case = module(dtype)

    def ours(x, Wqkv, Wo):
        layer = nn.SelfMultiheadAttn(16, 2, device="meta")
        layer.scaling *= 2
        weights = {"in_proj_weight": Wqkv, "out_proj_weight": Wo}
        return torch.func.functional_call(layer, weights, (x, None, None))[0]

    def reference(x, Wqkv, Wo):
        doubles_query = Wqkv.new_tensor([2, 1, 1]).view(3, 1, 1)
        return case.reference(
            x=x, Wqkv=(Wqkv.view(2, 3, 8, 16) * doubles_query).view(48, 16), Wo=Wo
        )

    return case.but(ours=ours, reference=reference)


def lower_right(dtype, queries, keys, **options):
    case = sdpa(dtype, queries=queries, keys=keys, **options)
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return case.but(
        ours=partial(case.ours, attn_mask=causal_lower_right(queries, keys)),
        reference=partial(case.reference, attn_mask=visible),
    )


def float_padding(dtype, **options):
    case = sdpa(dtype, **options).with_inputs(key_padding_mask=additive_mask(3, 7, dtype=dtype))
    return case.but(constants=("key_padding_mask",))


def by_item_and_padded(dtype):
    return sdpa(dtype, masks=("padding",)).with_inputs(attn_mask=~hiding_mask(3, 1, 5, 7))


@pytest.mark.parametrize(
    "case",
    [
        partial(sdpa, is_causal=True, scale=0.3),
        partial(sdpa, p=0.25),
        partial(sdpa, value_size=16),
        partial(sdpa, heads=4, kv_heads=2),
        partial(sdpa, heads=4, kv_heads=2, masks=("time",)),
        partial(sdpa, heads=4, kv_heads=2, queries=1, masks=("additive",)),
        partial(sdpa, heads=4, kv_heads=2, queries=1, masks=("padding",)),
        partial(sdpa, heads=4, kv_heads=2, queries=1, is_causal=True),
        partial(sdpa, queries=1, masks=("time", "padding")),
        by_item_and_padded,
        float_padding,
        partial(lower_right, queries=1, keys=7),
        partial(lower_right, queries=5, keys=5),
        partial(lower_right, queries=5, keys=7),
        partial(lower_right, queries=5, keys=7, heads=4, kv_heads=2),
        partial(module, cross=True, bias=True, masks=("padding",)),
        partial(module, norm_add=True, masks=("time",), p=0.5),
        partial(module, masks=("time", "padding")),
        rescaled,
        partial(drop_in, is_causal=True),
        partial(drop_in, cross=True, is_causal=True),
        partial(drop_in, batch_first=True, masks=("padding",)),
        partial(drop_in, cross=True, masks=("by_head",)),
    ],
)
@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_what_is_translated(accelerator, case, dtype):
    assert pytorch_takes(case(dtype), accelerator)


@pytest.mark.parametrize(
    "case",
    [
        partial(sdpa, masks=("time", "padding")),
        partial(sdpa, masks=("padding",), is_causal=True),
        lambda dtype: sdpa(dtype).with_inputs(attn_mask=~hiding_mask(5, 1)),
        lambda dtype: float_padding(dtype).but(constants=()),
        partial(lower_right, queries=7, keys=5),
        partial(sdpa, head_size=6),
        partial(sdpa, keys=0),
        partial(sdpa, scale=-1.0, is_causal=True),
        partial(sdpa, scale=1e-50, is_causal=True),
    ],
)
def test_what_would_break_a_promise_stays_ours(accelerator, case):
    assert not pytorch_takes(case(FP32), accelerator)


def test_switches_keep_a_call_ours(accelerator):
    def is_ours():
        with OpCalls("torch_ext") as seen:
            sdpa(FP32).call(accelerator)
        return bool(seen.calls)

    assert not is_ours()
    with torch_ext.use_kernels("own"):
        assert is_ours()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert is_ours()


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({}, "PyTorch's fused attention on .* in torch.float32, because our fused kernels do not"),
        ({"is_causal": True}, "our kernels on .*, because .* does not take a mask together with"),
    ],
)
def test_log_tells_the_backend_and_the_reason(accelerator, options, line, monkeypatch, capfd):
    monkeypatch.setenv("TORCH_EXT_LOG", "1")
    sdpa(FP32, masks=("padding",), **options).call(accelerator)
    assert re.match(f"torch_ext: scaled_dot_product_attention: {line}", capfd.readouterr().err)


@pytest.mark.parametrize("dtype", [FP16, torch.bfloat16, FP32])
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("name", ["key_padding_mask", "attn_mask"])
def test_pytorchs_kernels_give_zeros_for_a_query_with_no_key(accelerator, dtype, queries, name):
    case = sdpa(dtype, queries=queries, keys=130, head_size=64, masks=("padding",))
    padding = case.inputs["key_padding_mask"]
    padding[1] = True
    if name == "attn_mask":
        case.inputs["attn_mask"] = ~case.inputs.pop("key_padding_mask")[:, None, None]
    with backends.choosing(pytorch=True) as calls:
        results = case.run(case.place(accelerator))
    assert calls
    exact, _ = case.references(accelerator)
    for result, expected in zip(results.values(), exact.values(), strict=True):
        assert not result[1].any()
        assert (result - expected).abs().max() < 0.03 * expected.abs().max()


def test_dropout_there_is_pytorchs_own(accelerator):
    q, k, v = normal(3, 2, 2, 16, 8).to(accelerator)
    results = []
    for function in (attend, stock):
        torch.manual_seed(1)
        results.append(function(q, k, v, dropout_p=0.3).cpu())
    assert same_bits(*results)


@pytest.mark.parametrize("shape", [(2, 1, 1, 64), (1, 1, 64, 64)])
def test_pytorch_gets_a_mask_without_its_repeats(accelerator, shape, monkeypatch):
    x, mask = normal(2, 4, 64, 8).to(accelerator), (normal(*shape) > 0).to(accelerator)
    monkeypatch.setattr(torch._C._nn, stock.__name__, lambda *args, **_: args[3])
    monkeypatch.setattr(torch.nn.functional, stock.__name__, getattr(torch._C._nn, stock.__name__))
    assert attend(x, x, x, mask.expand(2, 4, 64, 64)).shape == shape


def test_the_host_never_waits_there(simulator):
    case = by_item_and_padded(FP32)
    operands = case.place("sim")
    with simulator.record() as run, backends.exact_libraries():
        case.step(operands)
    assert not run.kernels
    assert run.host_syncs == 0


@pytest.mark.parametrize(
    ("case", "name", "tensor", "mention"),
    [
        (sdpa, "key", torch.zeros(3, 2, 7, 12), "key"),
        (sdpa, "value", torch.zeros(3, 2, 7, 8).half(), "value"),
        (sdpa, "attn_mask", torch.zeros(5, 7).byte(), "attn_mask"),
        (sdpa, "key_padding_mask", torch.zeros(7, 3).bool(), "key_padding_mask"),
        (sdpa, "key_padding_mask", torch.zeros(7).bool(), "key_padding_mask"),
        (module, "x", torch.zeros(5, 3, 32), "in_proj_weight"),
        (module, "time", torch.zeros(5, 6).bool(), "attn_mask"),
        (partial(module, cross=True), "xkv", torch.zeros(7, 2, 16), "key"),
    ],
)
def test_bad_input_gets_our_message(accelerator, case, name, tensor, mention):
    with refused(mention):
        case(FP32).with_inputs(**{name: tensor}).call(accelerator)


@pytest.mark.parametrize("flag", [None, 1])
def test_causal_flag_need_not_be_a_bool(accelerator, flag):
    x = normal(5, 3, 16).to(accelerator)
    run = partial(nn.MultiheadAttention(16, 2, device=accelerator), x, x, x, need_weights=False)
    assert torch.equal(run(is_causal=flag)[0], run(is_causal=bool(flag))[0])


def test_an_exported_call_stays_ours(accelerator):
    x = normal(5, 3, 16).to(accelerator)
    program = torch.export.export(nn.SelfMultiheadAttn(16, 2, device=accelerator), (x, None, None))
    assert "torch_ext.attention_block" in str(program.graph)


@pytest.mark.parametrize(
    ("case", "is_ours"),
    [
        (partial(sdpa, FP32, masks=("padding",), heads=4, kv_heads=2), False),
        (partial(sdpa, FP32, is_causal=True, scale=0.3), False),
        (partial(module, FP32, norm_add=True, masks=("time",)), False),
        (partial(sdpa, FP32, masks=("padding",), is_causal=True), True),
    ],
)
def test_one_compiled_graph_makes_the_same_choice_for_every_size(accelerator, case, is_ours):
    torch.compiler.reset()
    graphs = []
    options = {"backend": backends.recording_backend(graphs), "fullgraph": True, "dynamic": True}
    compiled = torch.compile(case().ours, **options)
    for batch, length, stance in [(11, 9, "default"), (13, 17, "fail_on_recompile")]:
        sized = case(batch, queries=length, keys=length + 10)
        with torch.compiler.set_stance(stance):
            results = sized.but(ours=compiled).run(sized.place(accelerator))
        torch.testing.assert_close(
            results, sized.run(sized.place(accelerator)), rtol=1e-4, atol=1e-4
        )
    assert ("torch_ext" in graphs[0]) == is_ours
    with torch_ext.use_kernels("own"):
        sized.but(ours=compiled).call(accelerator)
    assert "torch_ext" in graphs[-1]


# What PyTorch's flash attention for the CPU gets wrong.


def test_overlapping_rows():
    query, key, value = normal(5).unfold(0, 4, 1), normal(3, 4), normal(3, 4)
    expected = (query @ key.T / 2).softmax(-1) @ value
    torch.testing.assert_close(attend(query, key, value), expected)


def test_large_scores_keep_their_probabilities():
    value = normal(5, 1).requires_grad_()
    attend(torch.full((1, 1), 1e4), torch.full((5, 1), 1e4), value).sum().backward()
    torch.testing.assert_close(value.grad, torch.full((5, 1), 0.2))


def test_nan_in_the_keys_shows():
    assert attend(normal(2, 4), torch.full((3, 4), math.nan), normal(3, 4)).isnan().all()


def test_a_huge_hidden_key_changes_nothing():
    query, key, value = normal(2, 4).abs() + 1, normal(3, 4), normal(3, 4)
    expected = attend(query, key[:2], value[:2])
    key[2] = 3e38
    torch.testing.assert_close(
        attend(query, key, value, torch.tensor([True, True, False])), expected
    )
