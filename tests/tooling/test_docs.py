"""The examples, links and paths in the pages at the root and under docs/."""

import re

import pytest

import torch_ext
from tests.support.devices import ROOT

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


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


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in found]


def anchors(page):
    """Those that GitHub gives to the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_links_lead_to_files_and_headings(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page(PAGES)
def test_paths_in_the_source_exist(page):
    folders = "csrc|tests|tools|torch_ext|examples|docs|benchmarks"
    paths = re.findall(rf"`((?:{folders})/[\w./]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(README)}
    assert [page.name for page in PAGES if page != README and page.resolve() not in linked] == []
