"""The examples, links and paths in the README and the docs."""

import re

import pytest

import torch_ext
from tests.support.devices import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def examples(page):
    """Each `python` block, after as many empty lines as make a traceback point into the page."""
    text = page.read_text()
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


@each_page([page for page in PAGES if examples(page)])
def test_examples_run_in_order(request, page, tmp_path, monkeypatch):
    if page.name == "simulator.md":
        simulator = request.getfixturevalue("simulator")
        monkeypatch.setattr(simulator, "enable", lambda *_, **__: None)  # The suite has done it.
    monkeypatch.chdir(tmp_path)
    names = {}
    with torch_ext.use_kernels("auto"):
        for example in examples(page):
            if "from transformers" in example:
                pytest.importorskip("transformers", minversion="5.27")
            exec(compile(example, str(page), "exec"), names)


@each_page(PAGES)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@each_page(PAGES)
def test_paths_in_the_source_exist(page):
    paths = re.findall(r"`((?:csrc|tests|tools|torch_ext|examples)/[\w./]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []
