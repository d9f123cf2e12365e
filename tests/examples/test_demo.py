"""The demo."""

import random
import re

import pytest
import torch

from examples import language_model, text
from examples.model import LanguageModel
from examples.plain_model import PlainLanguageModel


def test_the_two_models_have_the_same_loss_and_gradients():
    batch = text.make_batch([b"a ragged", b"batch of three passages", b"ok"], torch.device("cpu"))
    results = []
    for kind in (LanguageModel, PlainLanguageModel):
        torch.manual_seed(0)
        model = kind(width=128, dropout=0.0).double()
        model.clear_gradients()
        loss = language_model.loss_of(model, batch)
        loss.backward()
        results.append({"loss": loss} | {name: p.grad for name, p in model.named_parameters()})
    torch.testing.assert_close(*results)


def test_the_demo_learns_a_given_text(tmp_path, capsys):
    draw = random.Random(0)
    lines = [" ".join(draw.choices(["fused", "kernel", "row"], k=5)) for _ in range(40)]
    (tmp_path / "text").write_text("\n\n".join(lines))
    language_model.main(["--text", str(tmp_path / "text"), "--steps", "15", "--batch", "4"])

    printed = capsys.readouterr().out
    losses = re.search(r"held-out loss.* (\S+) +(\S+)", printed).groups()
    assert all(float(loss) < 1 for loss in losses)  # a uniform guess has 5.5
    errors = [float(percent) for percent in re.findall(r"(\S+)%", printed)]
    assert len(errors) == 4
    assert all(0 < error < 25 for error in errors)


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), ("hi", "10 passages")])
def test_the_demo_explains_an_unusable_text(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "text").write_text(content)
    with pytest.raises(SystemExit):
        language_model.main(["--text", str(tmp_path / "text")])
    assert message in capsys.readouterr().err


def test_the_default_text_has_passages_of_many_lengths():
    lengths = {len(passage) - 1 for passage in text.make_passages(text.MANUAL)}
    assert len(lengths) > 100
    assert 1 <= min(lengths) < max(lengths) == text.LONGEST
