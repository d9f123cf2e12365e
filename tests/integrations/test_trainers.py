"""Patched models under the training loops of transformers and sentence-transformers."""

import copy
import os
from unittest import mock

import pytest
import torch

import torch_ext
from tests.support.language_models import TOKENS, build, transformers
from tests.support.models import loss_curve
from tests.support.observe import OpCalls

pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore")

WORDS = ["good", "great", "fine", "warm", "bad", "dull", "poor", "cold", "the", "a", "film", "was"]
pretrained = pytest.mark.skipif(
    os.environ.get("TORCH_EXT_TEST_PRETRAINED") != "1",
    reason="downloads a model; TORCH_EXT_TEST_PRETRAINED=1 runs it",
)


def sentences(count):
    """Of uneven lengths. Even ones hold only words of praise, and odd ones only words of blame."""
    generator = torch.Generator().manual_seed(0)
    found = []
    for index in range(count):
        words = WORDS[4 * (index % 2) :][:4] + WORDS[8:]
        length = int(torch.randint(1, 12, (), generator=generator))
        chosen = torch.randint(len(words), (length,), generator=generator)
        found.append(" ".join([words[index % 4], *(words[each] for each in chosen)]))
    return found


def collate(rows):
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    tokens = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)
    labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def train(model, rows, folder, steps, rate, resume=None):
    """The loss at each step."""
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=rate,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_strategy="steps" if steps < 10 else "no",
        save_steps=3,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(model, arguments, collate, rows)
    with mock.patch("torch.accelerator.empty_cache"):  # The simulator's device has no cache.
        trainer.train(resume)
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("unpad", [False, True])
def test_trainer_trains_saves_and_resumes(family, unpad, tmp_path):
    rows = [
        # Trainer drops the last column, by the signature of the model's `forward`.
        {
            "input_ids": [2 + WORDS.index(word) for word in text.split()],
            "labels": i % 2,
            "text": text,
        }
        for i, text in enumerate(sentences(16))
    ]
    assert len(WORDS) + 2 <= TOKENS
    plain = build(family, head="ForSequenceClassification", classifier_dropout=0.0)
    patched, resumed = copy.deepcopy(plain), copy.deepcopy(plain)
    for model in (patched, resumed):
        assert len(torch_ext.patch(model, unpad=unpad).unpadded) == unpad
    expected = train(plain, rows, tmp_path / "plain", 6, 1e-3)
    with OpCalls("torch_ext") as seen:
        found = train(patched, rows, tmp_path / "patched", 6, 1e-3)
    assert any(op.__name__.startswith("varlen") for op, _, _ in seen.calls) == unpad
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)

    checkpoint = tmp_path / "patched" / "checkpoint-3"
    assert torch.equal(train(resumed, rows, tmp_path / "resumed", 6, 1e-3, checkpoint), found)
    torch.testing.assert_close(resumed.state_dict(), patched.state_dict())
    loaded = type(plain).from_pretrained(tmp_path / "patched" / "checkpoint-6")
    torch.testing.assert_close(loaded.state_dict(), patched.state_dict())


def assert_same_curves(curves):
    assert curves[0][-10:].mean() < curves[0][:10].mean() * 0.8
    torch.testing.assert_close(*curves, rtol=5e-3, atol=1e-4)


@pretrained
def test_distilbert_under_trainer(tmp_path):
    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = enumerate(sentences(64))
    rows = [{"input_ids": tokenizer(text)["input_ids"], "labels": i % 2} for i, text in texts]
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0
    )
    patched = copy.deepcopy(plain)
    assert torch_ext.patch(patched, unpad=True).unpadded == ["distilbert"]
    assert_same_curves([train(model, rows, tmp_path, 50, 2e-5) for model in (plain, patched)])


@pretrained
def test_minilm_under_sentence_transformers():
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    # It stays in eval mode, as the two would draw different dropout masks.
    plain = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    patched = copy.deepcopy(plain)
    assert len(torch_ext.patch(patched, unpad=True).unpadded) == 1
    texts = sentences(64)

    def loss_at(model, step):
        columns = (texts[step % 4 + start :: 8] for start in (0, 4))
        return MultipleNegativesRankingLoss(model)([model.preprocess(c) for c in columns], None)

    with OpCalls("torch_ext") as seen:
        loss_at(patched, 0)
    assert any(op.__name__.startswith("varlen") for op, _, _ in seen.calls)
    assert_same_curves([loss_curve(model.eval(), loss_at, rate=2e-5) for model in (plain, patched)])
