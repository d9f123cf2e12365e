"""scaled_dot_product_attention's window_size."""

import random

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

from tests.cases import attention
from tests.support import backends
from tests.support.data import half_and_single, normal
from tests.support.errors import refused
from tests.support.observe import OpCalls
from torch_ext import functional

pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")

WINDOWS = [(37, 37), (70, 0), (20, -1), (-1, 9), (1, 1), (130, 3)]


def lower_right(dtype, *, queries, keys, window_size, p=0.0, **options):
    """The reference gets the window and the causal rule as one boolean mask."""
    case = attention.sdpa(dtype, 2, queries=queries, keys=keys, p=p, **options)
    outside = attention.outside_window(queries, keys, (window_size[0], 0), keys - queries)
    bias = causal_lower_right(queries, keys)
    return case.but(
        ours=lambda **inputs: case.ours(attn_mask=bias, window_size=window_size, **inputs),
        reference=lambda **inputs: case.reference(attn_mask=~outside, **inputs),
    )


def random_case(seed, dtypes, longest):
    pick = random.Random(seed)
    heads, kv_heads = pick.choice([(1, 1), (2, 1), (2, 2)])
    options = {
        "queries": pick.randint(longest // 3, longest),
        "keys": pick.randint(longest // 3, longest),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": pick.choice([8, 64, 128]),
        "p": pick.choice([0.0, 0.25]),
        "masks": pick.choice([(), ("padding",)]),
        "window_size": WINDOWS[seed % len(WINDOWS)],
    }
    dtype = pick.choice(dtypes)
    if seed % 5 == 1:
        return lower_right(dtype, **options)
    options["masks"] += pick.choice([(), (), ("time",), ("additive",)])
    return attention.sdpa(dtype, pick.choice([1, 2]), is_causal=seed % 5 == 0, **options)


@pytest.mark.parametrize("seed", range(24))
def test_random_windows_on_the_cpu(seed):
    random_case(seed, [torch.bfloat16, torch.float32, torch.float64], 400).check("cpu")


@pytest.mark.sanitizer
@pytest.mark.parametrize("seed", range(6))
def test_random_windows_on_tensor_cores(check_fused, seed):
    check_fused(random_case(seed, [torch.float16, torch.bfloat16], 280))


def test_blocks_of_several_heads_and_items_on_the_general_path(device):
    """Each has only some of a head's queries, and starts at a later key than the first."""
    sizes = {"heads": 2, "queries": 290, "keys": 300, "head_size": 4}
    attention.sdpa(
        torch.float32, 2, masks=("additive",), p=0.25, window_size=(21, 2), **sizes
    ).check(device)


@half_and_single
@pytest.mark.parametrize("window_size", [(2, 3), (4, -1), (-1, 2), (50, 50)])
def test_one_query(device, dtype, window_size):
    """PyTorch takes such a call, on the keys in the window."""
    sizes = {"queries": 1, "keys": 9, "heads": 4, "kv_heads": 2, "window_size": window_size}
    attention.sdpa(dtype, masks=("padding",), **sizes).check(device)
    lower_right(dtype, **sizes).check(device)


@half_and_single
def test_a_window_of_one_key_gives_the_values(device, dtype):
    q, k, v = normal(3, 1, 2, 150, 8, dtype=dtype).to(device)
    out = functional.scaled_dot_product_attention(q, k, v, window_size=(0, 0))
    torch.testing.assert_close(out.cpu(), v.cpu())


@half_and_single
def test_keys_outside_every_window_of_a_tile_are_not_read(device, dtype):
    """A visit would spread their NaN, since 0 * NaN is NaN."""
    q, k, v = normal(3, 1, 1, 700, 8, dtype=dtype)
    v[:, :, :100] = v[:, :, 660:] = torch.nan
    q, k, v = (tensor.to(device).requires_grad_() for tensor in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, window_size=(30, 30))
    (grad_query,) = torch.autograd.grad(out, q, torch.ones_like(out))
    assert out.cpu()[:, :, 256:512].isfinite().all()
    assert grad_query.cpu()[:, :, 256:512].isfinite().all()


def test_the_formula_has_the_window_too():
    case = lower_right(torch.float64, queries=9, keys=12, window_size=(3, -1))
    query, key, value = case.inputs.values()
    found, _ = torch.func.vjp(lambda query: case.ours(query=query, key=key, value=value), query)
    torch.testing.assert_close(found, case.reference(**case.inputs))


@pytest.mark.parametrize("window_size", [(10**30, 2**31), [9, 9]], ids=str)
def test_a_window_that_hides_nothing(device, window_size):
    q, k, v = normal(3, 1, 2, 9, 8, dtype=torch.float16).to(device)
    out = functional.scaled_dot_product_attention(q, k, v, window_size=window_size)
    assert torch.equal(out.cpu(), functional.scaled_dot_product_attention(q, k, v).cpu())


def test_the_causal_window_goes_where_is_causal_goes(accelerator):
    q = normal(1, 2, 9, 8, dtype=torch.float16).to(accelerator)
    with backends.choosing(pytorch=True), OpCalls("torch_ext") as seen:
        functional.scaled_dot_product_attention(q, q, q, window_size=(-1, 0))
    assert not seen.calls


def test_a_compiled_window_serves_every_length():
    torch.compiler.reset()
    case = attention.sdpa(torch.float32, window_size=(3, 1))
    compiled = torch.compile(case.ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in [(11, "default"), (4, "fail_on_recompile")]:
        case = attention.sdpa(torch.float32, queries=length, keys=length + 2, window_size=(3, 1))
        with torch.compiler.set_stance(stance):
            case.verify(case.but(ours=compiled, inputs=case.operands).run(case.place("cpu")), "cpu")


@pytest.mark.parametrize("window_size", [(-2, 0), (1, 2, 3), 5, None, (1.5, 2), "ab"], ids=str)
def test_bad_windows(window_size):
    q = torch.ones(1, 1, 2, 8)
    with refused("scaled_dot_product_attention", "window_size"):
        functional.scaled_dot_product_attention(q, q, q, window_size=window_size)
