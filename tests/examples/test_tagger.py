"""examples/tagger.py."""

import re

import torch

from examples import tagger


def test_a_passages_tags_do_not_depend_on_its_batch(device):
    model = tagger.Tagger(width=8).to(device)
    passages = [b"a short one", b"and a much longer passage"]
    together, alone = (tagger.make_batch(some, device) for some in (passages, passages[:1]))
    assert tagger.with_spaces(alone.text[0].tolist(), alone.tags[0].tolist()) == "a short one "
    torch.testing.assert_close(model(*together[:2])[:1, :9].cpu(), model(*alone[:2]).cpu())


def test_it_learns_where_words_end(capsys):
    tagger.main(["--device", "cpu", "--steps", "30"])
    right, baseline = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out)[:2])
    assert right > baseline + 5
