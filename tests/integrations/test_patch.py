"""torch_ext.patch on models of torch.nn."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn.utils import parametrizations, parametrize

import torch_ext
from tests.support.data import normal
from tests.support.errors import refused
from tests.support.models import gradients, loss_curve, moved, ops_by_module, with_patched_copy
from tests.support.tolerance import assert_identical, same_bits

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

TOKENS, WIDTH = 11, 16
ATTENTION = ["encoder.layers.0.self_attn", "encoder.layers.1.self_attn"]
ATTENTION += ["decoder.layers.0.self_attn", "decoder.layers.0.multihead_attn"]
OPS = {
    "lstm": {"lstm_forward"},
    **{f"transformer.{name}": {"multihead_attention_forward"} for name in ATTENTION},
    "norm": {"rms_norm_forward"},
}


class Translator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(TOKENS, WIDTH)
        self.lstm = torch.nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
        self.transformer = torch.nn.Transformer(WIDTH, 2, 2, 1, 32, dropout=0.0, batch_first=True)
        self.norm = torch.nn.RMSNorm(WIDTH)
        self.head = torch.nn.Linear(WIDTH, TOKENS)
        self.head.weight = self.embedding.weight

    def forward(self, source, target, padding):
        length = target.shape[1]
        out = self.transformer(
            self.lstm(self.embedding(source))[0],
            self.embedding(target),
            tgt_mask=torch.ones(length, length, dtype=torch.bool, device=target.device).triu(1),
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return self.head(self.norm(out))


class NamedLstm(torch.nn.LSTM):
    """It adds to its parent and overrides nothing."""

    def __init__(self):
        super().__init__(4, 4)
        self.title = "encoder"

    def describe(self):
        return self.title.upper()


def batch(device="cpu", seed=0):
    source = torch.randint(TOKENS, (3, 6), generator=torch.Generator().manual_seed(seed))
    padding = torch.arange(6) >= torch.tensor([[6], [2], [4]])
    return source.to(device), source[:, :4].to(device), padding.to(device)


def loss_of(model, inputs):
    logits = model(*inputs)
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, inputs[1][:, 1:])


def test_results_and_gradients_stay(device):
    plain, patched, _ = with_patched_copy(Translator().double())
    expected, found = loss_of(plain, batch()), loss_of(moved(patched, device), batch(device))
    torch.testing.assert_close(found.cpu(), expected)
    torch.testing.assert_close(gradients(patched, found), gradients(plain, expected))


def test_the_reported_modules_run_our_ops():
    _, patched, report = with_patched_copy(Translator())
    assert report.patched == list(OPS)
    assert report.skipped == {}
    assert ops_by_module(patched, lambda: patched(*batch())) == OPS
    assert isinstance(patched.lstm, torch.nn.LSTM)


@pytest.mark.parametrize("hooked", [False, True])
@torch.no_grad()
def test_inference_with_the_encoders_own_fast_path(hooked):
    plain, patched, _ = with_patched_copy(Translator().eval())
    if hooked:  # Then the encoder's nested tensors reach the attention module.
        patched.transformer.encoder.layers[0].linear1.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(patched(*batch()), plain(*batch()))


def test_the_loss_curve_stays():
    plain, patched, _ = with_patched_copy(Translator())
    curves = [
        loss_curve(m, lambda m, step: loss_of(m, batch(seed=step % 4))) for m in (plain, patched)
    ]
    assert curves[0][-4:].mean() < curves[0][:4].mean() / 2
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)


def test_objects_keys_ties_and_hooks_stay_and_the_optimiser_goes_on():
    model = Translator()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    objects = [*model.modules(), *model.parameters()]
    state, calls = copy.deepcopy(model.state_dict()), []
    model.norm.register_forward_hook(lambda *_: calls.append("forward"))
    model.lstm.weight_hh_l0.register_hook(lambda _: calls.append("backward"))
    torch_ext.patch(model)

    assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, objects))
    assert list(model.state_dict()) == list(state)
    assert_identical(model.state_dict(), state)
    assert model.head.weight is model.embedding.weight
    loss_of(model, batch()).backward()
    optimiser.step()
    assert calls == ["forward", "backward"]
    assert not [name for name, value in model.state_dict().items() if same_bits(value, state[name])]


def test_a_second_call_changes_nothing():
    model = torch.nn.Sequential(Translator(), NamedLstm())
    first, classes = torch_ext.patch(model), list(map(type, model.modules()))
    assert torch_ext.patch(model) == first
    assert list(map(type, model.modules())) == classes


def saved_and_loaded(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_a_copy_is_patched_and_stands_alone(duplicate):
    model = torch.nn.ModuleList([Translator(), NamedLstm()])
    torch_ext.patch(model)
    other = duplicate(model)
    assert list(map(type, other.modules())) == list(map(type, model.modules()))
    expected = model[0](*batch())
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert same_bits(other[0](*batch()), expected)
    assert other[1](normal(2, 4))[0].any()


def test_a_subclass_keeps_its_name_and_methods():
    plain, patched, report = with_patched_copy(NamedLstm())
    assert report.patched == [""]
    assert isinstance(patched, NamedLstm)
    assert (repr(patched), patched.describe()) == (repr(plain), "ENCODER")
    x = normal(3, 2, 4)
    assert ops_by_module(patched, lambda: patched(x)) == {"": {"lstm_forward"}}
    torch.testing.assert_close(patched(x), plain(x))


def test_a_parametrisation_goes_on_and_can_be_removed():
    plain = parametrizations.weight_norm(torch.nn.LSTM(4, 4), "weight_hh_l0")
    _, patched, _ = with_patched_copy(plain)
    assert not isinstance(plain, torch_ext.nn.LSTM)  # A deep copy shares its class.
    x = normal(3, 2, 4)
    torch.testing.assert_close(*(gradients(m, m(x)[0].sum()) for m in (patched, plain)))
    assert type(parametrize.remove_parametrizations(patched, "weight_hh_l0")) is torch_ext.nn.LSTM
    torch.testing.assert_close(patched(x), plain(x))


def test_each_skip_has_its_reason_and_the_report_prints_them():
    class Doubled(torch.nn.RMSNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    class Clashing(torch.nn.LSTM):
        def _run(self):
            """A name that the drop-in needs."""

    wrapped = torch.nn.RMSNorm(4)
    wrapped.forward = wrapped.forward
    model = torch.nn.ModuleDict(
        {
            "stack": torch.nn.Sequential(*(torch.nn.RMSNorm(4) for _ in range(3))),
            "last": torch.nn.Sequential(torch.nn.LSTM(4, 4), torch.nn.GRU(4, 4)),
            "doubled": Doubled(4),
            "clashing": Clashing(4, 4),
            "wrapped": wrapped,
            "complex": torch.nn.RMSNorm(4, dtype=torch.complex64),
        }
    )
    classes = {name: type(module) for name, module in model.items()}
    assert str(torch_ext.patch(model)).splitlines() == [
        "torch_ext.patch: 4 patched, 4 skipped",
        "  patched stack.* (3)",
        "  patched last.0",
        "  skipped doubled: Doubled overrides forward",
        "  skipped clashing: Clashing overrides _run",
        "  skipped wrapped: its forward has been replaced on the instance",
        "  skipped complex: its weight is torch.complex64",
    ]
    assert {name: type(module) for name, module in model.items()} == classes


def test_a_model_on_meta_can_be_patched_before_it_has_weights():
    with torch.device("meta"):
        model = Translator()
    assert torch_ext.patch(model).patched == list(OPS)
    plain = Translator()
    model.load_state_dict(plain.state_dict(), assign=True)
    torch.testing.assert_close(model(*batch()), plain(*batch()))


def test_what_is_no_module_is_refused():
    with refused("model", "Module", "OrderedDict"):
        torch_ext.patch(Translator().state_dict())
