"""SelfMultiheadAttn and EncdecMultiheadAttn."""

import math
from functools import partial

import pytest
import torch

from tests.cases.attention import block_reference, module
from tests.cases.softmax_dropout import with_huge_mask
from tests.support.case import Case
from tests.support.data import each_float_type, each_half_type, half_and_single, normal
from tests.support.errors import refused
from tests.support.tolerance import assert_identical, same_bits
from torch_ext import nn

KINDS = {"self": {}, "separate": {"separate_qkv_params": True}, "encdec": {"cross": True}}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS.keys())
each_class = pytest.mark.parametrize("cls", [nn.SelfMultiheadAttn, nn.EncdecMultiheadAttn])


def build(cross=False, **options):
    return (nn.EncdecMultiheadAttn if cross else nn.SelfMultiheadAttn)(16, 2, **options)


@each_kind
@half_and_single
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("norm_add", [False, True])
@pytest.mark.parametrize("masks", [(), ("padding", "time")])
def test_every_combination(device, kind, dtype, bias, norm_add, masks):
    module(dtype, bias=bias, norm_add=norm_add, masks=masks, p=0.25, **kind).check(device)


@pytest.mark.parametrize("options", [{}, {"bias": True}, {"norm_add": True, "impl": "default"}])
@pytest.mark.parametrize("masks", [("additive",), ("additive", "time")])
def test_additive_mask_gets_a_gradient(device, options, masks):
    assert module(torch.float32, masks=masks, **options).check(device)["grad_padding"].any()


def test_mask_additive_needs_no_mask(device):
    module(torch.float32, mask_additive=True).check(device)


def test_masks_may_be_uint8(device):
    case = module(torch.float32, cross=True, masks=("padding", "time"))
    as_bytes = {name: 2 * case.inputs[name].byte() for name in ("padding", "time")}
    case.with_inputs(**as_bytes).check(device)


@each_float_type
@pytest.mark.parametrize(
    "sizes",
    [
        {"heads": 3, "head_size": 6, "queries": 43},
        {"batch": 1, "heads": 1, "head_size": 1, "queries": 1},
        {"heads": 1, "head_size": 43, "p": 0.25},
    ],
)
def test_odd_sizes(device, dtype, sizes):
    module(dtype, norm_add=True, bias=True, **sizes).check(device)


@half_and_single
@pytest.mark.parametrize("keys", [1025, 1088, 2049, 16385])
def test_long_rows(device, dtype, keys):
    module(dtype, 1, cross=True, head_size=2, queries=3, keys=keys).check(device)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dtype", "rows", "width"),
    [
        (torch.float16, 2500, 10),
        (torch.float32, 150, 200),
        (torch.bfloat16, 3, 1100),
        (torch.float16, 53, 1104),
        (torch.float32, 37, 1100),
        (torch.float64, 19, 4107),
    ],
)
def test_layer_norm_of_many_or_wide_rows(device, dtype, rows, width):
    # The weights would be huge, so they share their memory and get no gradient.
    layer = nn.EncdecMultiheadAttn(width, 1, include_norm_add=True, device="meta")
    shared = torch.empty(2 * width, width, dtype=dtype).uniform_(-(width**-0.5), width**-0.5)

    def ours(xq, xkv, gamma, beta):
        weight = shared.to(device)
        tensors = (weight[:width], weight, weight[width:], gamma, beta)
        parameters = dict(zip(layer.state_dict(), tensors, strict=True))
        return torch.func.functional_call(layer, parameters, (xq, xkv, None))[0]

    def reference(**given):
        weight = shared.to(given["xq"].dtype)
        return block_reference(1, 0, Wq=weight[:width], Wkv=weight, Wo=weight[width:], **given)[
            "out"
        ]

    shapes = {"xq": (rows, 1, width), "xkv": (3, 1, width), "gamma": (width,), "beta": (width,)}
    inputs = {name: normal(*shape, dtype=dtype) + 0.5 for name, shape in shapes.items()}
    results = ["output0", *(f"grad_{name}" for name in inputs)]
    Case(ours, reference, inputs, dtype, sum_lengths=dict.fromkeys(results, width)).check(device)


@each_float_type
def test_layer_norm_of_one_column_passes_on_no_gradient(device, dtype):
    case = module(dtype, 9, heads=1, head_size=1, norm_add=True)
    assert torch.equal(case.check(device)["grad_x"], case.operands["grad_output0"])


def test_layer_norm_of_rows_with_a_large_mean(device):
    case = module(torch.float32, norm_add=True, head_size=22)
    case.inputs["x"] += 1000
    case.check(device)


@each_half_type
def test_norm_weights_may_be_fp32(device, dtype):
    case = module(dtype, norm_add=True)
    case.with_inputs(gamma=1 + normal(16, std=0.3), beta=normal(16)).check(device)


@each_kind
@half_and_single
def test_wholly_padded_item_changes_no_weight_gradient(device, kind, dtype):
    case = module(dtype, bias=True, masks=("padding",), **kind)
    case.inputs["padding"][2] = True
    case.operands["grad_output0"][:, 2] = 0
    results = case.check(device)
    assert torch.equal(results["output0"][:, 2], case.inputs["bo"].expand(5, 16))

    def without_last_item(tensors):
        return {
            name: value[:, :2] if value.dim() == 3 else value for name, value in tensors.items()
        }

    assert not any(results[name][:, 2].any() for name in results if name.startswith("grad_x"))
    smaller = case.but(inputs=without_last_item(case.operands))
    smaller.with_inputs(padding=case.inputs["padding"][:2]).verify(
        without_last_item(results), device
    )


def test_each_query_sees_its_last_ten_keys(device):
    window = torch.ones(600, 600, dtype=torch.bool).tril().triu(-9)
    module(torch.float16, 1, heads=1, queries=600).with_inputs(time=~window).check(device)


@each_float_type
def test_finfo_min_is_an_ordinary_number(device, dtype):
    mask = torch.zeros(3, 5, dtype=dtype)
    mask[0, :3] = mask[1] = torch.finfo(dtype).min
    case = with_huge_mask(module(dtype, mask_additive=True), "padding", mask)
    out = case.check(device)["output0"]
    assert out[:, 1].any(-1).all()


@each_kind
def test_scores_beyond_fp16(device, kind):
    """Rows are one-hot. On a coarse grid, what cancels in their gradients does so exactly."""
    case = module(torch.float16, **kind)
    for name, operand in case.operands.items():
        operand.mul_(8).round_().mul_(64 if name.startswith("x") else 1 / 8)
    case.check(device)


@each_kind
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("is_training", [None, True, False])
def test_is_training_overrides_the_modules_mode(device, kind, training, is_training):
    modes = {"training": training, "is_training": is_training}
    module(torch.float32, norm_add=True, p=0.5, **modes, **kind).check(device)


@each_class
def test_ignored_arguments(device, cls):
    layer = cls(16, 2, device=device)
    query, key, other = (normal(5, 3, 16).to(device) for _ in range(3))
    out, weights = layer(query, key, other, need_weights=True)
    assert weights is None
    assert same_bits(out, layer(query, key if cls is nn.EncdecMultiheadAttn else None, None)[0])


@each_class
def test_constructor_arguments_are_kept(cls):
    defaults = {"dropout": 0.0, "bias": False, "include_norm_add": False, "impl": "fast"}
    chosen = {"dropout": 0.1, "bias": True, "include_norm_add": True, "impl": "default"}
    if cls is nn.SelfMultiheadAttn:
        defaults |= {"separate_qkv_params": False, "mask_additive": False}
        chosen |= {"separate_qkv_params": True, "mask_additive": True}
    sizes = {"embed_dim": 32, "num_heads": 2, "head_dim": 16, "scaling": 0.25}
    for layer, expected in [(cls(32, 2), defaults), (cls(32, 2, *chosen.values()), chosen)]:
        assert {name: getattr(layer, name) for name in sizes | expected} == sizes | expected


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("self", {"in_proj_weight": 48}),
        ("separate", {"q_weight": 16, "k_weight": 16, "v_weight": 16}),
        ("encdec", {"in_proj_weight_q": 16, "in_proj_weight_kv": 32}),
    ],
)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("impl", "norm_names"),
    [
        (None, ()),
        ("fast", ("lyr_nrm_gamma_weights", "lyr_nrm_beta_weights")),
        ("default", ("lyr_nrm.weight", "lyr_nrm.bias")),
    ],
)
def test_state_dict_and_initialisation(kind, rows, bias, impl, norm_names):
    rows, bound = rows | {"out_proj_weight": 16}, math.sqrt(3 / 16)
    torch.manual_seed(1)
    expected = {name: torch.empty(n, 16).uniform_(-bound, bound) for name, n in rows.items()}
    biases = {name.replace("weight", "bias"): torch.zeros(n) for name, n in rows.items()}
    expected |= biases if bias else {}
    expected |= zip(norm_names, [torch.ones(16), torch.zeros(16)], strict=False)

    torch.manual_seed(1)
    layer = build(bias=bias, include_norm_add=bool(impl), impl=impl or "fast", **KINDS[kind])
    assert list(layer.state_dict()) == list(expected)
    torch.testing.assert_close(layer.state_dict(), expected)
    assert bias or all(getattr(layer, name) is None for name in biases)

    for parameter in layer.parameters():
        parameter.detach().fill_(7)
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.testing.assert_close(layer.state_dict(), expected)


@each_kind
@pytest.mark.parametrize("saved_as", ["fast", "default"])
@pytest.mark.parametrize("loaded_as", ["fast", "default"])
def test_either_spelling_of_the_norm_loads(kind, saved_as, loaded_as):
    source, target = (
        torch.nn.Sequential(build(include_norm_add=True, impl=impl, **kind))
        for impl in (saved_as, loaded_as)
    )
    for parameter in source.parameters():
        parameter.detach().normal_()
    target.load_state_dict(source.state_dict())
    assert_identical(*(dict(enumerate(each.state_dict().values())) for each in (source, target)))


def test_packed_weights_are_interleaved_per_head(device):
    """Against PyTorch's module, so that our own reference is not the only witness."""
    theirs = torch.nn.MultiheadAttention(16, 2, dtype=torch.float64)

    def reference(x, Wqkv, bqkv, Wo, bo, padding):
        def stacked(packed):
            return packed.unflatten(0, (2, 3, 8)).transpose(0, 1).flatten(0, 2)

        tensors = (stacked(Wqkv), stacked(bqkv), Wo, bo)
        call = partial(torch.func.functional_call, theirs, dict(zip(names, tensors, strict=True)))
        return call((x, x, x, padding))[0]

    names = list(theirs.state_dict())
    case = module(torch.float64, bias=True, masks=("padding",)).but(reference=reference)
    case.inputs["padding"][:, 0] = False
    case.check(device)


@pytest.mark.parametrize("options", [{}, {"cross": True}, {"mask_additive": True}])
def test_padding_mask_of_the_other_kind_is_refused(device, options):
    x = normal(5, 3, 16).to(device)
    mask = x.new_zeros(3, 5, dtype=torch.bool if "mask_additive" in options else torch.float32)
    with refused("key_padding_mask", mask.dtype):
        build(device=device, **options)(x, x, x, key_padding_mask=mask)


@each_class
def test_float_time_mask_is_refused(device, cls):
    x = normal(5, 3, 16).to(device)
    with refused("attn_mask", torch.float32):
        cls(16, 2, device=device)(x, x, x, attn_mask=x.new_zeros(5, 5))


@each_class
@pytest.mark.parametrize(
    ("name", "value"), [("num_heads", 3), ("num_heads", 0), ("impl", "slow"), ("dropout", 1.5)]
)
def test_bad_constructor_arguments(cls, name, value):
    with refused(name, value):
        cls(**{"embed_dim": 16, "num_heads": 2, name: value})
