"""nn.MultiheadAttention, the drop-in for torch.nn.MultiheadAttention."""

from functools import partial

import pytest
import torch

from tests.support.case import Case
from tests.support.data import additive_mask, each_float_type, each_half_type, hiding_mask, normal
from tests.support.errors import refused
from tests.support.observe import OpCalls, saved_for_backward
from tests.support.tolerance import assert_identical, same_bits
from torch_ext import nn

WIDTH, HEADS, BATCH, QUERIES = 16, 2, 3, 5
OPTIONS = [
    {},
    {"bias": False, "batch_first": True},
    {"add_bias_kv": True},
    {"add_zero_attn": True, "batch_first": True},
    {"kdim": 6, "vdim": 9, "add_bias_kv": True, "add_zero_attn": True},
    {"kdim": 6, "vdim": 6, "bias": False},
]
each_option = pytest.mark.parametrize("options", OPTIONS)
each_path = pytest.mark.parametrize("need_weights", [False, True])
pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched")


def mask_of(kind, *shape, dtype):
    """The first key stays visible, or PyTorch would give NaN."""
    mask = hiding_mask(*shape) if kind == "bool" else additive_mask(*shape, dtype=dtype)
    mask[..., 0] = 0
    return mask


def drop_in(
    dtype=torch.float32,
    sources="query",
    *,
    batch=(BATCH,),
    padding=None,
    mask=None,
    per_head=False,
    options=None,
    training=True,
    **keywords,
):
    """`sources` names the distinct tensors among query, key and value."""
    theirs, ours = (
        cls(WIDTH, HEADS, **options or {}).train(training)
        for cls in (torch.nn.MultiheadAttention, nn.MultiheadAttention)
    )
    keys = QUERIES if sources == "query" else 7
    sizes = {"query": (QUERIES, WIDTH), "key": (keys, theirs.kdim), "value": (keys, theirs.vdim)}
    inputs = {}
    for name in sources.split():
        length, width = sizes[name]
        leading = (*batch, length) if theirs.batch_first else (length, *batch)
        inputs[name] = normal(*leading, width, dtype=dtype)
    if padding:
        inputs["key_padding_mask"] = mask_of(padding, *batch, keys, dtype=dtype)
    if mask:
        heads = [HEADS * (batch[0] if batch else 1)] if per_head else []
        inputs["attn_mask"] = mask_of(mask, *heads, QUERIES, keys, dtype=dtype)
    shapes = {name: parameter.shape for name, parameter in theirs.named_parameters()}
    inputs |= {name: normal(*shape, dtype=dtype, std=0.3) for name, shape in shapes.items()}

    def call(layer, query, key=None, value=None, **given):
        parameters = {name: given.pop(name) for name in shapes}
        key = query if key is None else key
        arguments = (query, key, key if value is None else value)
        out, weights = torch.func.functional_call(layer, parameters, arguments, keywords | given)
        assert (weights is not None) == keywords.get("need_weights", True)
        return out if weights is None else (out, weights)

    return Case(partial(call, ours), partial(call, theirs), inputs, dtype)


def causal_mask(keys=QUERIES):
    return torch.ones(QUERIES, keys, dtype=torch.bool).triu(1)


@each_option
def test_parameters_and_initialisation(options):
    layers = []
    for cls in (nn.MultiheadAttention, torch.nn.MultiheadAttention):
        torch.manual_seed(1)
        layers.append(cls(WIDTH, HEADS, **options))
    ours, theirs = layers
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_identical(ours.state_dict(), theirs.state_dict())
    assert isinstance(ours, torch.nn.MultiheadAttention)


@each_option
@each_path
@pytest.mark.parametrize("batch", [(BATCH,), ()], ids=["batched", "unbatched"])
def test_every_option(device, options, need_weights, batch):
    kinds = ["query key value"]
    if options.get("kdim") == options.get("vdim"):
        kinds += ["query key"] if "kdim" in options else ["query key", "query"]
    for sources in kinds:
        common = {"batch": batch, "options": options, "need_weights": need_weights}
        drop_in(sources=sources, padding="bool", mask="float", per_head=True, **common).check(
            device
        )


@pytest.mark.parametrize("padding", [None, "bool", "float"])
@pytest.mark.parametrize("mask", [None, "bool", "float"])
@pytest.mark.parametrize(
    ("sources", "need_weights"), [("query", False), ("query key value", False), ("query", True)]
)
def test_masks_combine(device, padding, mask, sources, need_weights):
    drop_in(sources=sources, padding=padding, mask=mask, need_weights=need_weights).check(device)


@each_half_type
@each_path
def test_two_16_bit_masks_are_added_in_fp32(device, dtype, need_weights):
    """A constant mask changes no probability, but a 16-bit sum with it rounds the other away."""
    case = drop_in(dtype, padding="float", need_weights=need_weights).but(constants=("attn_mask",))
    case = case.with_inputs(attn_mask=torch.full((QUERIES, QUERIES), 2048, dtype=dtype))
    case.but(reference=lambda attn_mask, **rest: case.reference(**rest)).check(device)


def test_two_masks_of_finfo_min_hide_nothing(device):
    """Their sum is beyond fp16, where it would be -inf."""
    case = drop_in(torch.float16, padding="float", mask="float")
    for name in ("key_padding_mask", "attn_mask"):
        case.inputs[name].fill_(torch.finfo(torch.float16).min)
    _, weights = case.call(device)
    torch.testing.assert_close(weights.cpu().sum(-1), torch.ones(BATCH, QUERIES).half())


@each_float_type
@each_path
def test_every_type(device, dtype, need_weights):
    drop_in(dtype, padding="bool", mask="bool", need_weights=need_weights).check(device)


@pytest.mark.parametrize("batch", [(BATCH,), ()], ids=["batched", "unbatched"])
def test_weights_of_each_head(device, batch):
    drop_in(sources="query key", batch=batch, average_attn_weights=False).check(device)


@each_path
@pytest.mark.parametrize("padding", [None, "bool"])
@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True}])
def test_the_causal_hint_is_taken_where_pytorch_takes_it(device, need_weights, padding, options):
    # A wrong hint, which shows whether the hint or the mask was used.
    common = {"padding": padding, "options": options, "need_weights": need_weights}
    drop_in(mask="bool", is_causal=True, **common).check(device)


@each_path
@pytest.mark.parametrize("sources", ["query", "query key value"])
def test_is_causal_needs_no_mask(device, need_weights, sources):
    case = drop_in(sources=sources, padding="bool", need_weights=need_weights, is_causal=True)
    mask = causal_mask(case.inputs["key_padding_mask"].shape[1])
    case.but(reference=partial(case.reference, attn_mask=mask)).check(device)


@each_path
def test_a_query_that_sees_no_key_gives_the_output_bias(device, need_weights):
    case = drop_in(padding="bool", need_weights=need_weights)
    case.inputs["key_padding_mask"][1] = True
    results = case.run(case.place(device))
    assert all(result.isfinite().all() for result in results.values())
    assert torch.equal(results["output0"][:, 1], case.inputs["out_proj.bias"].expand(QUERIES, -1))
    assert not results["grad_query"][:, 1].any()


def test_every_path_drops_what_the_returned_weights_show(device):
    layer = nn.MultiheadAttention(WIDTH, HEADS, 0.5, device=device, dtype=torch.float64)
    x = normal(40, BATCH, WIDTH, dtype=torch.float64).to(device)

    def run(value, **keywords):
        torch.manual_seed(1)
        return layer(x, x, value, **keywords)

    out, dropped = run(x, average_attn_weights=False)
    for value in (x, x.clone()):
        torch.testing.assert_close(run(value, need_weights=False)[0].cpu(), out.cpu())
    layer.eval()
    dropped, whole = dropped.cpu(), run(x, average_attn_weights=False)[1].cpu()
    assert 0.47 < (dropped == 0).double().mean() < 0.53
    torch.testing.assert_close(dropped, 2 * whole * (dropped != 0))


@each_path
def test_eval_mode_drops_nothing(device, need_weights):
    drop_in(options={"dropout": 0.5}, training=False, need_weights=need_weights).check(device)


@pytest.mark.parametrize("sources", ["query", "query key"])
def test_the_common_case_is_one_op_that_saves_no_scores(sources):
    case = drop_in(sources=sources, padding="bool", options={"dropout": 0.1}, need_weights=False)
    with OpCalls("torch_ext") as seen:
        saved = saved_for_backward(case, "cpu")
    assert [str(call[0]) for call in seen.calls] == [
        "torch_ext.multihead_attention_forward.default"
    ]
    assert not [tensor for tensor in saved if tensor.shape[-2:] in ((5, 5), (5, 7))]


@each_path
@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True}])
def test_autocast(device, need_weights, options):
    layer = nn.MultiheadAttention(WIDTH, HEADS, device=device, **options)
    x = normal(QUERIES, BATCH, WIDTH).to(device)
    mask = mask_of("float", QUERIES, QUERIES, dtype=torch.float32).to(device)
    exact = layer(x, x, x, attn_mask=mask, need_weights=need_weights)[0]
    with torch.autocast(device, torch.bfloat16):
        out = layer(x, x, x, attn_mask=mask, need_weights=need_weights)[0]
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float().cpu(), exact.cpu(), atol=0.03, rtol=0)
    out.sum().backward()
    assert {parameter.grad.dtype for parameter in layer.parameters()} == {torch.float32}


@each_path
@pytest.mark.parametrize("shape", [(0, BATCH, WIDTH), (QUERIES, 0, WIDTH)])
def test_empty_input(device, need_weights, shape):
    layer = nn.MultiheadAttention(WIDTH, HEADS, device=device)
    x = torch.empty(shape, device=device)
    out = layer(x, x, x, need_weights=need_weights)[0]
    assert out.shape == shape
    out.sum().backward()
    assert not layer.in_proj_weight.grad.cpu().any()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_nested_tensors_go_to_pytorch():
    ours = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True).eval()
    x = torch.nested.nested_tensor([normal(3, WIDTH), normal(5, WIDTH)])
    outputs = [cls.forward(ours, x, x, x)[0] for cls in (type(ours), torch.nn.MultiheadAttention)]
    assert same_bits(*(output.to_padded_tensor(0.0) for output in outputs))


@each_path
@pytest.mark.parametrize(
    ("name", "bad", "mentions"),
    [
        ("query", torch.zeros(5, 3, 12), [16, 12]),
        ("query", torch.zeros(5, 16), [2, 3]),
        ("key", torch.zeros(7, 4, 16), [3, 4]),
        ("value", torch.zeros(6, 3, 16), [7, 6]),
        ("key_padding_mask", torch.zeros(3, 5), [7, 5]),
        ("key_padding_mask", torch.zeros(3, 7, dtype=torch.int64), ["bool", torch.int64]),
        ("attn_mask", torch.zeros(7, 5), ["queries, keys"]),
        ("attn_mask", torch.zeros(3, 5, 7), [6, 3]),
        ("attn_mask", torch.zeros(5, 7, dtype=torch.int32), ["bool", torch.int32]),
    ],
)
def test_bad_input_is_refused(need_weights, name, bad, mentions):
    memory = torch.zeros(7, 3, WIDTH)
    arguments = {"query": torch.zeros(5, 3, WIDTH), "key": memory, "value": memory, name: bad}
    with refused("MultiheadAttention", name, *mentions):
        nn.MultiheadAttention(WIDTH, HEADS)(**arguments, need_weights=need_weights)


@each_path
@pytest.mark.parametrize("autocasts", [False, True])
def test_scores_beyond_fp16(device, need_weights, autocasts):
    """With the identity for projections, the scores are the same in both types."""
    layer = nn.MultiheadAttention(WIDTH, HEADS, bias=False)
    layer.in_proj_weight.data = torch.eye(WIDTH).repeat(3, 1)
    layer.out_proj.weight.data = torch.eye(WIDTH)
    x = (300 * normal(QUERIES, BATCH, WIDTH)).half().float()
    expected, _ = torch.nn.MultiheadAttention.forward(layer, x, x, x)

    dtype = torch.float32 if autocasts else torch.float16
    layer, x = layer.to(device, dtype), x.to(device, dtype)
    with torch.autocast(device, torch.float16, enabled=autocasts):
        out, weights = layer(x, x, x, need_weights=need_weights)
    torch.testing.assert_close(out.cpu(), expected.half())
    assert weights is None or (weights.dtype == torch.float16 and weights.isfinite().all())
