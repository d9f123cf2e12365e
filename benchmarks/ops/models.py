"""Models of transformers on padded batches: `patch(model, unpad=True)` beside the stock model.

The weights are random and stay in fp32. A 16-bit type means autocast.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

import torch_ext
from benchmarks.ops.steps import training
from benchmarks.workload import Benchmark, Call, Data, Workload, compiled

BUCKETS = 4
CLASSES = 8


class Shape(NamedTuple):
    batch: int
    length: int
    fill: int  # The share of real tokens, in per cent.
    layers: int
    width: int
    p: float = 0.1


# From a model, its tokens and their mask to one row of features for each sequence.
Encode = Callable[[Module, Tensor, Tensor], Tensor]


def skewed_lengths(shape: Shape) -> Tensor:
    """Many short sequences and a few long ones: a power of evenly spread numbers, shuffled."""
    spread = torch.linspace(1, 1 / shape.batch, shape.batch)
    candidates = (shape.length * spread ** torch.linspace(0, 8, 801)[:, None]).round().clamp(min=2)
    best = (100 * candidates.mean(dim=1) / shape.length - shape.fill).abs().argmin()
    return candidates[best].long()[torch.randperm(shape.batch)]


def contenders(model: Module, encode: Encode, shape: Shape, data: Data) -> dict[str, Call]:
    """Calls that give the batch's features. The patched model shares the stock one's parameters."""
    model.to(data.device).train()
    patched = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    if not (report := torch_ext.patch(patched, unpad=True)).unpadded:
        raise RuntimeError(str(report))
    lengths = skewed_lengths(shape)
    visible = (torch.arange(shape.length) < lengths[:, None]).long().to(data.device)
    tokens = torch.randint(5, 100, visible.shape, device=data.device) * visible

    def run(model: Module, tokens: Tensor = tokens, visible: Tensor = visible) -> Tensor:
        with torch.autocast(data.device.type, data.dtype, enabled=data.dtype != torch.float32):
            return encode(model, tokens, visible).float()

    # As a loader would: sequences of like length go together, padded to their own longest.
    order = lengths.argsort()
    buckets = [
        [each[rows, : lengths[rows].max()] for each in (tokens, visible)]
        for rows in order.chunk(BUCKETS)
    ]
    back = order.argsort().to(data.device)

    def by_buckets() -> Tensor:
        # Nested in this, the calls share autocast's copies of the weights.
        with torch.autocast(data.device.type, data.dtype, enabled=data.dtype != torch.float32):
            return torch.cat([run(model, *bucket) for bucket in buckets])[back]

    return {
        "ours": functools.partial(run, patched),
        "eager": functools.partial(run, model),
        "length buckets": by_buckets,
        "compiled": functools.partial(compiled(run), model),
    }


def whole_step(
    model: Module, encode: Encode, loss: Callable[[Tensor], Tensor], shape: Shape, data: Data
) -> Workload:
    calls = contenders(model, encode, shape, data)
    losses = {name: lambda call=call: loss(call()) for name, call in calls.items()}
    return training([model], losses.pop("ours"), losses, checks_biases=False)


def configured(family: str, shape: Shape, **settings: Any) -> Any:
    import transformers  # Only these benchmarks need it.

    sizes = {"hidden_size": shape.width, "num_hidden_layers": shape.layers, "num_labels": CLASSES}
    sizes |= {
        "num_attention_heads": max(shape.width // 64, 1),
        "intermediate_size": 4 * shape.width,
    }
    if family == "bert":
        sizes |= {"hidden_dropout_prob": shape.p, "attention_probs_dropout_prob": shape.p}
    return transformers.AutoConfig.for_model(family, **sizes | settings)


def made(head: str, config: Any) -> Any:
    import transformers

    return getattr(transformers, f"AutoModel{head}").from_config(config)


def mean_of_tokens(model: Module, tokens: Tensor, visible: Tensor) -> Tensor:
    hidden = model(tokens, attention_mask=visible).last_hidden_state
    return (hidden * visible[..., None]).sum(dim=1) / visible.sum(dim=1, keepdim=True)


def summed_loss(logits: Tensor, labels: Tensor, visible: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return (losses.view_as(visible) * visible).sum(dim=1)


def build_bert_body(shape: Shape, data: Data) -> Workload:
    """`BertModel` alone, with no head and no optimiser."""
    model = made("", configured("bert", shape))
    calls = contenders(model, mean_of_tokens, shape, data)
    leaves = [each for name, each in model.named_parameters() if "key.bias" not in name]
    return Workload(calls["ours"], {"eager": calls["eager"]}, leaves, counts_activations=True)


def build_bert(shape: Shape, data: Data) -> Workload:
    """Classifies each sequence."""
    model = made("ForSequenceClassification", configured("bert", shape))
    labels = torch.randint(CLASSES, (shape.batch,), device=data.device)
    return whole_step(
        model,
        lambda model, tokens, visible: model(tokens, attention_mask=visible).logits,
        lambda logits: F.cross_entropy(logits, labels),
        shape,
        data,
    )


def build_minilm(shape: Shape, data: Data) -> Workload:
    """Matches the first half of the batch with the second, by InfoNCE."""
    model = made("", configured("bert", shape, num_attention_heads=shape.width // 32))
    matches = torch.arange(shape.batch // 2, device=data.device)

    def loss(embeddings: Tensor) -> Tensor:
        firsts, seconds = F.normalize(embeddings, dim=1).chunk(2)
        return F.cross_entropy(20 * firsts @ seconds.T, matches)

    return whole_step(model, mean_of_tokens, loss, shape, data)


def build_modernbert(shape: Shape, data: Data) -> Workload:
    """Classifies each token. Two layers of three have a window of 128."""
    config = configured("modernbert", shape, intermediate_size=3 * shape.width // 2)

    def encode(model: Module, tokens: Tensor, visible: Tensor) -> Tensor:
        return summed_loss(model(tokens, attention_mask=visible).logits, tokens % CLASSES, visible)

    return whole_step(made("ForTokenClassification", config), encode, torch.mean, shape, data)


def build_llama_lora(shape: Shape, data: Data) -> Workload:
    """Predicts the next token, with adapters of rank 16 on every projection."""
    import peft

    heads = max(shape.width // 256, 1)
    config = configured("llama", shape, num_key_value_heads=heads, vocab_size=16 * shape.width)
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)

    def encode(model: Module, tokens: Tensor, visible: Tensor) -> Tensor:
        logits = model(tokens, attention_mask=visible, use_cache=False).logits
        return summed_loss(logits[:, :-1], tokens[:, 1:], visible[:, 1:])

    model = peft.get_peft_model(made("ForCausalLM", config), adapters)
    return whole_step(model, encode, torch.mean, shape, data)


def at_fills(shape: Shape, fills: tuple[int, ...] = (40, 70, 100)) -> list[Shape]:
    return [shape._replace(fill=fill) for fill in fills]


def benchmark(build: Any, cuda: list[Shape], cpu: list[Shape]) -> Benchmark:
    tiny = cpu[0]._replace(batch=4, length=8, layers=2, width=64)
    return Benchmark(build, cuda=cuda, cpu=cpu, tiny=[tiny], is_whole_step=True)


BERT_BODY = benchmark(
    build_bert_body,
    cuda=at_fills(Shape(128, 256, 0, layers=12, width=768), (50, 100)),
    cpu=at_fills(Shape(16, 128, 0, layers=12, width=768), (42, 100)),
)
BERT = benchmark(
    build_bert,
    cuda=at_fills(Shape(128, 256, 0, layers=12, width=768)),
    cpu=at_fills(Shape(8, 64, 0, layers=12, width=768)),
)
MINILM = benchmark(
    build_minilm,
    cuda=at_fills(Shape(1024, 128, 0, layers=6, width=384)),
    cpu=at_fills(Shape(32, 64, 0, layers=6, width=384)),
)
MODERNBERT = benchmark(
    build_modernbert,
    cuda=at_fills(Shape(32, 1024, 0, layers=22, width=768, p=0.0)),
    cpu=at_fills(Shape(4, 256, 0, layers=3, width=768, p=0.0)),
)
LLAMA_LORA = benchmark(
    build_llama_lora,
    cuda=at_fills(Shape(16, 1024, 0, layers=16, width=2048, p=0.0)),
    cpu=at_fills(Shape(8, 128, 0, layers=4, width=512, p=0.0)),
)
