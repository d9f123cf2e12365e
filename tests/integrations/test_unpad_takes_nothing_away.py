"""What people do to a model's masks, rows and layers gives the stock result under `unpad=True`.

The model either goes on dropping its padding or runs padded, and each row says which.
"""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import torch_ext
from tests.support.language_models import batch, build, transformers
from tests.support.models import gradients, with_patched_copy
from tests.support.observe import OpCalls

pytestmark = pytest.mark.filterwarnings("ignore")

TABLE = []


class Encoder(torch.nn.Module):
    """torch.nn's, with the signature of a transformers model."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(32, 16)
        layer = torch.nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True)
        self.stack = torch.nn.TransformerEncoder(layer, 2)

    def forward(self, input_ids, attention_mask):
        return (self.stack(self.embedding(input_ids), src_key_padding_mask=attention_mask == 0),)


def model_of(family):
    return Encoder() if family == "torch.nn" else build(family, head="", use_cache=False)


def done_to(*families, unpads):
    """Adds a row to the table: a function from a model to any tensors."""

    def add(action):
        name = action.__name__
        TABLE.extend(pytest.param(action, each, unpads, id=f"{name}-{each}") for each in families)
        return action

    return add


def real_tokens(model, layout="right", **options):
    inputs = {name: batch(layout)[name] for name in ("input_ids", "attention_mask")}
    return model(**inputs, **options)[0][inputs["attention_mask"].bool()]


def step(model, layout="right", **options):
    output = real_tokens(model, layout, **options)
    return output, gradients(model, output.sin().sum())


def is_unpadded(seen):
    return any("varlen" in op.__name__ for op, _, _ in seen.calls)


# Masks


@done_to("bert", "llama", unpads=True)
def a_mask_that_is_reused_before_backward(model):
    mask = batch()["attention_mask"].bool()
    output = model(batch()["input_ids"], attention_mask=mask)[0][mask.clone()]
    mask.fill_(True)
    return gradients(model, output.sin().sum())


@done_to("llama", unpads=False)
def attention_that_is_told_to_look_ahead(model):
    for layer in model.layers:
        layer.self_attn.is_causal = False
    return step(model, "whole")


def padding_alone(attention_mask, **unused):
    return attention_mask.bool()[:, None, None]


@done_to("llama", unpads=False)
def another_mask_function_in_the_models_file(model):
    with mock.patch(f"{type(model).__module__}.create_causal_mask", padding_alone):
        return step(model)


@done_to("llama", unpads=False)
def another_mask_function_in_the_registry(model):
    with mock.patch.dict(transformers.AttentionMaskInterface._global_mapping, sdpa=padding_alone):
        return step(model)


@done_to("bert", unpads=False)
def another_mask_method(model):
    model._create_attention_masks = lambda **unused: (torch.eye(9).bool()[None, None], None)
    return step(model)


@done_to("llama", "gpt2", unpads=False)
def a_cache_under_its_former_name(model):
    cache = transformers.StaticCache(config=model.config, max_cache_len=12)
    with torch.no_grad():
        return real_tokens(model, past_key_values=cache, use_cache=True), cache.layers[0].keys


@done_to("llama", unpads=False)
def generate_without_a_cache(model):
    generator = build("llama").eval()
    generator.model = model.eval()
    prompt = {name: batch("left")[name] for name in ("input_ids", "attention_mask")}
    return generator.generate(**prompt, max_new_tokens=3, use_cache=False)


# Adapters, and other tools that go by row


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear", **options)
    return peft.get_peft_model(model, config)


@done_to("bert", "llama", unpads=False)
def an_adapter_for_each_row(model):
    names = ["default", "__base__", "default"]
    return real_tokens(with_lora(model).eval(), adapter_names=names)


@done_to("bert", "llama", unpads=True)
def dora_with_saved_norms_and_checkpointing(model):
    model.activation_checkpointing_enable()
    return step(with_lora(model, use_dora=True, modules_to_save=["LayerNorm", "input_layernorm"]))


@done_to("bert", "torch.nn", unpads=False)
def per_sample_gradients_from_opacus(model):
    opacus = pytest.importorskip("opacus")
    for name, weight in model.named_parameters():
        weight.requires_grad_("query" in name or "linear1" in name)
    real_tokens(opacus.GradSampleModule(model)).sin().sum().backward()
    return [weight.grad_sample for weight in model.parameters() if weight.requires_grad]


# Wrappers


def replica_of(module):
    """As DataParallel makes one, which it does only on GPUs."""
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: replica_of(child) for name, child in module._modules.items()}
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else weight.clone())
    return replica


@done_to("bert", "llama", "torch.nn", unpads=True)
def data_parallel(model):
    return gradients(model, real_tokens(replica_of(model)).sin().sum())


@done_to("bert", "gpt2", "torch.nn", unpads=True)
def checkpoint_wrappers(model):
    layers = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)
    return step(model)


@done_to("bert", "llama", "torch.nn", unpads=True)
def accelerates_hooks_that_were_removed(model):
    hooks = pytest.importorskip("accelerate.hooks")
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    hooks.remove_hook_from_module(model, recurse=True)
    return step(copy.deepcopy(model))


@done_to("torch.nn", unpads=False)
def a_wrapper_that_collects_attention_maps(model):
    attention, maps = model.stack.layers[0].self_attn, []
    forward = attention.forward
    attention.forward = lambda *args, **kwargs: forward(*args, **kwargs | {"need_weights": True})
    attention.register_forward_hook(lambda _, __, output: maps.append(output[1]))
    return step(model), maps


@done_to("torch.nn", unpads=False)
def attention_of_the_users_own_that_adds_its_mask(model):
    class Pooling(torch.nn.Module):
        def forward(self, query, key, value, key_padding_mask, **unused):
            return ((query @ key.mT + key_padding_mask[:, None]).softmax(-1) @ value,)

    layer = model.stack.layers[0]
    layer.self_attn = Pooling()
    return layer(model.embedding(batch()["input_ids"]), None, batch()["attention_mask"] == 0)


@pytest.mark.parametrize(("action", "family", "unpads"), TABLE)
def test_the_result_is_the_stock_models(action, family, unpads):
    plain, patched, report = with_patched_copy(model_of(family), unpad=True)
    assert report.unpadded
    torch.manual_seed(1)
    expected = action(plain)
    torch.manual_seed(1)
    with OpCalls("torch_ext") as seen:
        found = action(patched)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-4)
    assert is_unpadded(seen) == unpads


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_model_that_accelerate_has_dispatched_is_patched_and_unpatched(family):
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(model_of(family), "cpu")
    expected = real_tokens(model)
    assert not torch_ext.patch(model, unpad=True).skipped
    with OpCalls("torch_ext") as seen:
        torch.testing.assert_close(real_tokens(model), expected, rtol=1e-4, atol=1e-5)
    assert is_unpadded(seen)
    torch_ext.unpatch(model)
    assert torch.equal(real_tokens(model), expected)


@pytest.mark.parametrize(
    ("family", "name", "change"),
    [
        ("llama", "layers.0.self_attn", {"attention_mask": torch.ones(3, 1, 9, 9).bool()}),
        ("torch.nn", "stack.layers.0.self_attn", {"attn_mask": torch.eye(9)}),
        ("torch.nn", "stack.layers.0.self_attn", {"need_weights": True}),
    ],
)
def test_a_hook_that_packed_tokens_cannot_serve_is_an_error(family, name, change):
    model = model_of(family)
    torch_ext.patch(model, unpad=True)
    model.get_submodule(name).register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | change), with_kwargs=True
    )
    with pytest.raises(RuntimeError, match=r"Call torch_ext\.unpatch"):
        real_tokens(model)


@pytest.mark.parametrize("setting", [{"is_causal": False}, {"output_attentions": True}])
def test_a_config_under_which_no_call_is_unpadded_is_reported(setting):
    report = torch_ext.patch(build("llama", "eager", head="", **setting), unpad=True)
    [(name, value)] = setting.items()
    assert report.unpadded == []
    assert report.skipped == {"": f"it stays padded, as its config has {name}={value}"}


@contextlib.contextmanager
def in_bfloat16():
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("way", ["on meta", "without weights", "in bfloat16"])
def test_the_way_in_which_models_are_being_built_does_not_fail_the_first_trials(way):
    from torch_ext._patch.huggingface import layers, models

    contexts = {
        "on meta": lambda: torch.device("meta"),
        "without weights": lambda: pytest.importorskip("accelerate").init_empty_weights(),
        "in bfloat16": in_bfloat16,
    }
    for family, kind in (("bert", "eager"), ("qwen3_moe", "sdpa")):
        expected = torch_ext.patch(build(family, kind), unpad=True)
        models._tried.clear()
        layers._holds.cache_clear()
        with contexts[way]():
            report = torch_ext.patch(build(family, kind), unpad=True)
        assert (report.patched, report.unpadded) == (expected.patched, expected.unpadded)
