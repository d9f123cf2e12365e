"""Builds a tiny model of any type in transformers, and finds inputs that it takes.

There is no list of the models' settings. Sizes are cut by their usual names, in a few ways, and the
first way that gives a model which runs is taken.
"""

import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_PARAMETERS, LARGEST_IMAGE = 40_000_000, 520
BATCH, LENGTH = 2, 8

# The first pattern that matches a setting's whole name gives its greatest value.
HEADS = {r"(.*_)?(head_dim|head_size)|d_kv|d_head|kv_channels": 16, r"rotary_dim": 8}
HIDDEN = r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|emb_dim)"
HIDDEN += r"|d_model|n_embd|dim|d_embed|projection_dim|word_embed_proj_dim|cross_attention_dim"
COUNTS = {
    r"(.*_)?(kv_lora_rank|q_lora_rank|o_lora_rank)": 16,
    r"(.*_)?(n|num)_(.*_)?heads?|.*attention_heads": 2,
    r"(.*_)?(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim|d_ff|d_inner|n_inner)(_mlp)?": 32,
    r"(n|num)_(routed_|local_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_groups?|topk_group|n_shared_experts": 1,
    r"(mamba_)?chunk_size": 4,
}
LAYERS = r"(n|num)_(.*_)?layers?|(en|de)coder_layers|depth"
WORDS = {r".*vocab_size(_per_layer_input)?": 300}
NARROW = HEADS | COUNTS | {HIDDEN: 32}
WAYS = [
    NARROW | WORDS | {LAYERS: 2, r"image_size": 32, r"patch_size": 16},
    NARROW | WORDS | {LAYERS: 2},
    # These two keep the usual sizes of heads, on which rotary embeddings may depend.
    COUNTS | WORDS | {LAYERS: 2, HIDDEN: 128},
    COUNTS | WORDS | {LAYERS: 2, HIDDEN: 256},
    NARROW | WORDS,
    NARROW | {LAYERS: 2},
    WORDS | {LAYERS: 2},
    WORDS | {LAYERS: 1},
    {},
]
# Settings that some configs leave for a checkpoint to give.
UNSET = r"head_dim|n_(routed|shared)_experts|num_experts(_per_tok)?|top_k_experts|vocab_size"
UNSET += r"|moe_intermediate_size"


def settings_of(config, way):
    """The arguments of a smaller config of its class."""
    changed, settings = {}, vars(config)
    for name, value in settings.items():
        size = next((n for pattern, n in way.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            changed[name] = settings_of(value, way) | {"model_type": value.model_type}
        elif size is None:
            continue
        elif (type(value) is int and size < value) or (value is None and re.fullmatch(UNSET, name)):
            changed[name] = size
    for name, value in settings.items():
        if name.endswith("token_id") and type(value) is int and "vocab_size" in changed:
            changed |= {name: 200 + value % 100} if value >= changed["vocab_size"] else {}
    return changed


def class_of(kind):
    """A language model where there is one, so that it can generate."""
    for names in (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
    ):
        if kind in names:
            name = names[kind] if isinstance(names[kind], str) else names[kind][0]
            if hasattr(transformers, name):
                yield getattr(transformers, name)


def kinds():
    return sorted(
        {*modeling_auto.MODEL_MAPPING_NAMES, *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    )


def candidate_inputs(model):
    """Each combination of text, an image and sound that its `forward` has arguments for."""
    config, names = model.config, inspect.signature(model.forward).parameters
    tokens = torch.randint(3, 20, (BATCH, LENGTH))
    visible = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [5]])).long()
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    size = size if max(size) <= LARGEST_IMAGE else (256, 256)
    channels, frames = getattr(vision, "num_channels", 3), getattr(vision, "num_frames", 2)
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_size", 80)
    steps = 2 * getattr(config, "max_source_positions", 32)

    text = {"input_ids": tokens, "attention_mask": visible}
    texts = [text, text | {"use_cache": False}, {"input_ids": tokens}, {}]
    others = [
        {},
        {"pixel_values": (BATCH, channels, *size)},
        {"pixel_values": (BATCH, frames, channels, *size)},
        {"input_values": (BATCH, 2000)},
        {"input_values": (BATCH, 1, 2000)},
        {"input_features": (BATCH, bins, steps)},
        {"input_values": (BATCH, getattr(config, "max_length", 64), bins)},
        {"input_features": (BATCH, 64, bins)},
    ]
    targets = [{}, {"decoder_input_ids": tokens[:, :5]}]
    for text, other, target in itertools.product(texts, others, targets[::-1]):
        if (text or other) and all(name in names for name in text | other | target):
            yield text | target | {name: torch.randn(shape) for name, shape in other.items()}


def tiny_model(kind):
    """`(model, inputs)`, or None if no way gives one that runs."""
    for cls, way in itertools.product(class_of(kind), WAYS):
        try:
            config = cls.config_class(**settings_of(cls.config_class(), way))
            with torch.device("meta"):
                if sum(each.numel() for each in cls(config).parameters()) > MOST_PARAMETERS:
                    continue
            model = cls(config).float().eval()
            candidates = list(candidate_inputs(model))
        except Exception:
            continue
        for inputs in candidates:
            try:
                with torch.no_grad():
                    model(**inputs)
            except Exception:
                continue
            return model, inputs
    return None
