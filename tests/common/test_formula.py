"""Each op's plain formula, and what it serves: transforms, forward mode, subclasses and ONNX."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_ext
from tests import cases
from tests.cases import attention, each, lstm, residual_norm, softmax_dropout
from tests.support.case import DROPOUT_SEED
from tests.support.data import normal
from tests.support.derivatives import of_variables
from tests.support.errors import refused
from tests.support.observe import OpCalls
from torch_ext import functional, nn

# PyTorch's own forward-mode rules are scripted.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`:DeprecationWarning")

VARIANTS = cases.WITH_AUTOGRAD | {
    "grouped_heads": partial(attention.sdpa, heads=4, kv_heads=2, is_causal=True, scale=0.3),
    "boolean_mask": partial(attention.sdpa, masks=("time",), value_size=3, keys=37, p=0.1),
    "all_dropped": partial(attention.sdpa, p=1.0),
    "causal_softmax": partial(softmax_dropout.functional_call, is_causal=True, scale=0.5),
    "fp32_residual": partial(
        residual_norm.layer_norm, residual_type=torch.float32, absent=["weight"], p=0.1
    ),
    "lstm_bare": partial(lstm.functional_call, bias=False, projection=3, state=False, ragged=True),
}


def by_formula(function):
    def call(*args, **keywords):
        with forward_ad.dual_level():
            return function(*args, **keywords)

    return call


@each(VARIANTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_formula_meets_the_tolerance_rule_with_the_kernels_dropout_mask(op, dtype):
    case = op(dtype)
    with OpCalls("torch_ext") as seen:
        results = case.but(ours=by_formula(case.ours), inputs=case.operands).run(case.place("cpu"))
    assert not seen.calls
    case.verify(results, "cpu")


@each(cases.WITH_AUTOGRAD)
def test_an_empty_batch(op):
    case = op(torch.float32, batch=0)
    results = case.but(ours=by_formula(case.ours), inputs=case.operands).run(case.place("cpu"))
    torch.testing.assert_close(results, case.run(case.place("cpu")))


def test_the_formula_has_the_fused_kernels_dropout_mask(tensor_core_device):
    """With equal scores and the identity for V, the output is zero exactly at the drops."""
    q = torch.zeros(2, 2, 64, 64, dtype=torch.float16, device=tensor_core_device)
    v = torch.eye(64).expand_as(q).to(q)
    masks = []
    for wrap in (lambda function: function, by_formula):
        torch.manual_seed(DROPOUT_SEED)
        masks.append(wrap(functional.scaled_dot_product_attention)(q, q, v, None, 0.3).cpu() == 0)
    assert torch.equal(*masks)


def scalar(function):
    return lambda *variables: sum(output.sin().sum() for output in function(*variables))


def directions(variables):
    return tuple(torch.arange(x.numel()).view(x.shape).cos().to(x) for x in variables)


def grad(function, variables):
    return torch.func.grad(scalar(function), tuple(range(len(variables))))(*variables)


def jvp(function, variables):
    return torch.func.jvp(function, variables, directions(variables))


def jacrev(function, variables):
    return torch.func.jacrev(lambda *x: function(*x)[0].flatten()[:5])(*variables)


def vmap(function, variables):
    stacked = [torch.stack([x, x / 2]) for x in variables]
    return torch.vmap(function, randomness="same")(*stacked)


def vmap_of_grad(function, variables):
    first, *others = variables
    per_sample = torch.vmap(lambda x: grad(function, (x, *others)), randomness="same")
    return per_sample(torch.stack([first, first / 2]))


def hessian(function, variables):
    """Of two steps, one along each direction. `torch.func.hessian` itself refuses dropout."""

    def along(steps):
        moved = zip(variables, directions(variables), strict=True)
        return scalar(function)(*[x + steps[i % 2] * d for i, (x, d) in enumerate(moved)])

    steps = torch.zeros(2, dtype=torch.float64)
    return torch.func.jacfwd(torch.func.jacrev(along), randomness="same")(steps)


def forward_mode(function, variables):
    with forward_ad.dual_level():
        duals = map(forward_ad.make_dual, variables, directions(variables))
        return [tuple(forward_ad.unpack_dual(output)) for output in function(*duals)]


def batched_gradients(function, variables):
    outputs = function(*variables)
    fed = [torch.stack([d, d.square()]) for d in directions(outputs)]
    return torch.autograd.grad(outputs, variables, fed, is_grads_batched=True)


def vmap_of_backward(function, variables):
    outputs = function(*variables)
    fed = [torch.stack([d, d.square()]) for d in directions(outputs)]
    return torch.vmap(partial(torch.autograd.grad, outputs, variables))(fed)


def vectorised_jacobian(function, variables):
    def first_few(*x):
        return function(*x)[0].flatten()[:5]

    return torch.autograd.functional.jacobian(first_few, variables, vectorize=True)


TRANSFORMS = [
    *(grad, jvp, jacrev, hessian, forward_mode),
    *(batched_gradients, vmap_of_backward, vectorised_jacobian),
]


@each(cases.WITH_AUTOGRAD)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_gives_what_it_gives_on_the_reference(op, transform):
    case = op(torch.float64)
    expected = transform(*of_variables(case, "cpu", reference=True))
    torch.testing.assert_close(transform(*of_variables(case, "cpu")), expected)


@each(cases.WITH_AUTOGRAD)
def test_vmap_and_per_sample_gradients_equal_a_loop_over_the_kernels(device, op):
    function, variables = of_variables(op(torch.float64), device)

    def stacked(*results):
        return [torch.stack(parts).cpu() for parts in zip(*results, strict=True)]

    def gradients(*leaves):
        return torch.autograd.grad(scalar(function)(*leaves), leaves)

    looped = stacked(function(*variables), function(*[x / 2 for x in variables]))
    torch.testing.assert_close([y.cpu() for y in vmap(function, variables)], looped)
    looped = stacked(gradients(*variables), gradients(variables[0] / 2, *variables[1:]))
    torch.testing.assert_close([g.cpu() for g in vmap_of_grad(function, variables)], looped)


def test_vmap_over_masks_lengths_and_ends():
    x, weights = normal(4, 2, 8), list(torch.nn.LSTM(8, 8).parameters())
    matrices = normal(3, 8, 5)

    def call(lengths, ends):
        padding = torch.arange(4) >= lengths[:, None]
        q = functional.lstm(x, None, weights, lengths)[0].transpose(0, 1)
        y = functional.scaled_dot_product_attention(q, q, q, key_padding_mask=padding)
        return functional.grouped_matmul(y.flatten(0, 1), matrices, ends, allow_trailing=True)

    lengths, ends = torch.tensor([[4, 0], [1, 3]]), torch.tensor([[0, 8, 8], [3, 4, 6]])
    looped = torch.stack([call(*each) for each in zip(lengths, ends, strict=True)])
    torch.testing.assert_close(torch.vmap(call)(lengths, ends), looped)


def test_vmap_may_draw_a_mask_for_each_sample():
    drop = torch.vmap(partial(functional.softmax_dropout, p=0.5), randomness="different")
    assert not torch.equal(*drop(torch.zeros(2, 4, 64)))


@pytest.mark.parametrize("transform", [jvp, hessian, forward_mode, vmap_of_grad, batched_gradients])
def test_an_lstm_that_goes_to_pytorch_by_default(transform):
    function, variables = of_variables(lstm.functional_call(torch.float32), "cpu")
    expected = transform(function, variables)
    with torch_ext.use_kernels("auto"):
        torch.testing.assert_close(transform(function, variables), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_the_hessian_of_multihead_attention_is_pytorchs(batch_first, need_weights):
    ours, stock = (
        kind(4, 2, batch_first=batch_first, dtype=torch.float64)
        for kind in (nn.MultiheadAttention, torch.nn.MultiheadAttention)
    )
    ours.load_state_dict(stock.state_dict())
    mask = normal(6, 3, 3, dtype=torch.float64)

    def loss(layer, need_weights, x):
        return layer(x, x, x, attn_mask=mask, need_weights=need_weights)[0].square().sum()

    x = normal(3, 3, 4, dtype=torch.float64)
    expected = torch.func.hessian(partial(loss, stock, True))(x)
    torch.testing.assert_close(torch.func.hessian(partial(loss, ours, need_weights))(x), expected)


@pytest.mark.parametrize("transform", [grad, jvp, vmap_of_grad])
def test_an_lstm_on_a_packed_sequence(transform):
    layer, lengths = nn.LSTM(4, 4, bidirectional=True, dtype=torch.float64), [2, 4, 1]
    x = normal(4, 3, 4, dtype=torch.float64)
    rows = torch.arange(12).view(4, 3)
    packed = torch.nn.utils.rnn.pack_padded_sequence(rows, lengths, enforce_sorted=False)

    def of_packed(x):
        output, state = layer(packed._replace(data=x.flatten(0, 1)[packed.data]))
        return output.data, *state

    def of_padded(x):
        output, state = layer(x, lengths=lengths)
        return output.flatten(0, 1)[packed.data], *state

    torch.testing.assert_close(transform(of_packed, (x,)), transform(of_padded, (x,)))


@pytest.mark.filterwarnings("ignore:Lower right causal bias will produce NaNs")
def test_a_lower_right_causal_mask():
    for queries, keys in ((5, 3), (3, 5)):
        q, k = normal(2, 2, queries, 4), normal(2, 2, keys, 4)
        mask = causal_lower_right(queries, keys)
        attend = partial(functional.scaled_dot_product_attention, q, k, k, mask)
        torch.testing.assert_close(by_formula(attend)(), attend())


def test_what_is_hidden_or_padding_has_no_effect_on_the_formula():
    x, weights = normal(4, 2, 8), list(torch.nn.LSTM(8, 8).parameters())
    matrices, padding = normal(2, 8, 5), torch.tensor([[False, False, False, True]] * 2)

    def loss(x, filler):
        x = torch.where(padding.T[..., None], filler, x)
        k = x.transpose(0, 1).nan_to_num(3e38)
        results = (
            functional.lstm(x, None, weights, [3, 3])[0],
            functional.grouped_matmul(x.flatten(0, 1), matrices, [2, 6], allow_trailing=True),
            functional.scaled_dot_product_attention(k[:, :3], k, k, key_padding_mask=padding),
        )
        return sum(result.square().sum() for result in results)

    run = torch.func.grad_and_value(loss)
    torch.testing.assert_close(run(x, torch.nan), run(x, 0.0))


@each(cases.WITH_AUTOGRAD)
def test_a_subclass_with_ops_of_its_own(op):
    function, variables = of_variables(op(torch.float64), "cpu")
    pairs = [TwoTensor(x.detach(), x.detach() / 2).requires_grad_() for x in variables]
    with OpCalls("torch_ext") as seen:
        found = (function(*pairs), torch.autograd.grad(scalar(function)(*pairs), pairs))
    assert not seen.calls
    expected = (function(*variables), torch.autograd.grad(scalar(function)(*variables), variables))
    torch.testing.assert_close(tree_map_only(TwoTensor, lambda pair: pair.a, found), expected)


def test_swiglu_writes_into_a_subclass():
    x = normal(3, 4)
    pair, out = TwoTensor(x, 2 * x), TwoTensor(torch.zeros(3, 4), torch.zeros(3, 4))
    assert functional.swiglu(pair, gate=pair, out=out) is out
    torch.testing.assert_close(out.b, functional.swiglu(2 * x, gate=2 * x))


@each(cases.WITH_AUTOGRAD)
def test_the_formula_refuses_what_the_kernels_refuse(op):
    case = op(torch.float32)
    for name in case.variables:
        arguments = case.inputs | {name: case.inputs[name].long()}
        messages = []
        for call in (case.ours, by_formula(case.ours)):
            with pytest.raises((RuntimeError, TypeError)) as caught:
                call(**arguments)
            messages.append(str(caught.value))
        assert messages[0] == messages[1]


def test_bad_lengths_and_ends_are_refused_under_vmap():
    x, weights = normal(4, 1, 8), list(torch.nn.LSTM(8, 8).parameters())
    for bad in ([-1], [5]):
        with refused("lengths"):
            torch.vmap(partial(functional.lstm, x, None, weights))(torch.tensor([[2], bad]))
    multiply = partial(functional.grouped_matmul, x[:, 0], normal(2, 8, 3))
    for bad in ([-1, 4], [5, 4], [1, 3], [1, 5]):
        with refused("group_ends"):
            torch.vmap(multiply)(torch.tensor([[2, 4], bad]))


class Call(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, *tensors):
        return tree_leaves(self.case.ours(**dict(zip(self.case.inputs, tensors, strict=True))))


@each(cases.only("swiglu", "rms_norm", "sdpa", "lstm"))
@pytest.mark.parametrize("transform", [grad, jvp, vmap])
def test_an_exported_program_can_be_transformed(op, transform):
    case = op(torch.float64)
    program = torch.export.export(Call(case), tuple(case.inputs.values())).module()
    assert "torch_ext" in program.code
    exported = case.but(ours=lambda **given: program(*given.values()))
    expected = transform(*of_variables(case, "cpu"))
    torch.testing.assert_close(transform(*of_variables(exported, "cpu")), expected)


@each(cases.only("swiglu", "rms_norm", "softmax_dropout", "sdpa", "grouped_matmul"))
def test_a_transform_compiles_whole(op):
    case = op(torch.float64)
    first = case.variables[0]

    def slope(x):
        return torch.func.grad(lambda x: case.ours(**case.inputs | {first: x}).sin().sum())(x)

    torch.compiler.reset()
    results = []
    for call in (slope, torch.compile(slope, backend="eager", fullgraph=True)):
        torch.manual_seed(DROPOUT_SEED)
        results.append(call(case.inputs[first]))
    torch.testing.assert_close(*results)
