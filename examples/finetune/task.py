"""The task: among the passages of a batch, find the second half that belongs to each first half."""

import random
import textwrap
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from examples.text import paragraphs

Pair = tuple[str, str]
Batch = dict[str, Tensor]  # The tokenizer's tensors: all first halves, and then all second halves.

SHORTEST, LONGEST = 60, 800  # characters in a passage
MOST_TOKENS = 128
MOST_HELD_OUT = 64
TEMPERATURE = 0.05


def make_pairs(text: bytes) -> list[Pair]:
    """The halves of each distinct passage, shuffled. Rules and tables have too few letters."""
    passages = dict.fromkeys(
        passage
        for paragraph in paragraphs(text)
        for passage in textwrap.wrap(paragraph.decode(errors="replace"), LONGEST)
        if len(passage) >= SHORTEST and sum(map(str.isalpha, passage)) > len(passage) / 3
    )
    pairs = list(map(_halves, passages))
    random.Random(0).shuffle(pairs)
    return pairs


def _halves(passage: str) -> Pair:
    middle = len(passage) // 2
    space = passage.rfind(" ", middle // 2, middle)
    cut = space if space >= 0 else middle
    return passage[:cut], passage[cut:].lstrip()


class Task:
    def __init__(self, tokenizer: Any, pairs: list[Pair]) -> None:
        self.tokenizer = tokenizer
        split = min(len(pairs) // 5, MOST_HELD_OUT)
        self.held_out, self.training = pairs[:split], pairs[split:]

    def tokenize(self, pairs: list[Pair]) -> Batch:
        firsts, seconds = zip(*pairs, strict=True)
        # Few widths occur, so that a warm-up can meet them all.
        options = {"padding": True, "pad_to_multiple_of": 16, "return_tensors": "pt"}
        texts = [*firsts, *seconds]
        return dict(self.tokenizer(texts, truncation=True, max_length=MOST_TOKENS, **options))

    def batches(self, size: int) -> Iterator[Batch]:
        """Without end. No pair is in a batch twice, where it would be its own wrong match."""
        draw = random.Random(0)
        while True:
            yield self.tokenize(draw.sample(self.training, min(size, len(self.training))))


def moved(batch: Batch, device: torch.device | str) -> Batch:
    return {name: tensor.to(device) for name, tensor in batch.items()}


def padding_share(batch: Batch) -> float:
    return 1 - batch["attention_mask"].float().mean().item()


def loss_of(model: Module, batch: Batch, autocast: torch.dtype | None = None) -> Tensor:
    """InfoNCE over mean-pooled embeddings. Only the model runs under autocast."""
    visible = batch["attention_mask"]
    with torch.autocast(visible.device.type, autocast, enabled=autocast is not None):
        tokens = model(**batch).last_hidden_state
    firsts, seconds = F.normalize((tokens.float() * visible[..., None]).sum(1), dim=1).chunk(2)
    matches = torch.arange(len(firsts), device=visible.device)
    return F.cross_entropy(firsts @ seconds.T / TEMPERATURE, matches)
