"""The docstrings of the public names, and the page that is written from them."""

import doctest
import inspect
import sys

import pytest
import torch

import torch_ext
from tools import api_page

MEMBERS = {
    title: member
    for namespace in api_page.NAMESPACES
    for title, member in api_page.members(namespace).items()
}


def faults(title, member):
    """What a docstring lacks. A module's `forward` is shown by the example of its class."""
    parts, signature = api_page.sections(member), api_page.signature(member)
    arguments = list(signature.parameters) if signature else []
    described = [field.name for field in api_page.split_fields(parts.get("Args", ""))[1]]
    returns = inspect.isfunction(member) and inspect.signature(member).return_annotation is not None
    holds = {
        "a summary": parts[""],
        f"Args for exactly {arguments}, each with its type": described == arguments,
        "Returns": parts.get("Returns") or not returns,
        "an Example": ">>>" in parts.get("Example", "") or title.endswith(".forward"),
    }
    return [need for need, is_met in holds.items() if not is_met]


def test_every_public_namespace_is_on_the_page():
    pending, namespaces = [torch_ext], set()
    while pending:
        module = pending.pop()
        public = [getattr(module, name) for name in module.__all__]
        pending += filter(inspect.ismodule, public)
        if not all(map(inspect.ismodule, public)):
            namespaces.add(module.__name__)
    assert namespaces == set(api_page.NAMESPACES)


@pytest.mark.parametrize("title", MEMBERS)
def test_the_docstring_is_whole(title):
    assert faults(title, MEMBERS[title]) == []


def test_a_poor_docstring_is_found_out():
    def undocumented(x, gate): ...

    def forgetful(x, gate):
        """Gates `x`.

        Args:
            x (Tensor): The input.
        """

    lacks = ["Args for exactly ['x', 'gate'], each with its type", "Returns", "an Example"]
    assert faults("forgetful", forgetful) == lacks
    assert faults("undocumented", undocumented) == ["a summary", *lacks]


@pytest.fixture
def _forget_apex():
    """The example of `install` registers Apex's names."""
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in ("apex", "fast_multihead_attn"):
            del sys.modules[name]


@pytest.mark.usefixtures("_forget_apex")
@pytest.mark.parametrize("title", [title for title in MEMBERS if not title.endswith(".forward")])
def test_the_example_runs_and_prints_what_it_shows(title):
    names = {"torch": torch, "torch_ext": torch_ext}
    text = api_page.sections(MEMBERS[title])["Example"]
    example = doctest.DocTestParser().get_doctest(text, names, title, None, None)
    with torch_ext.use_kernels("auto"):
        failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted > 0
    assert failed == 0


def test_the_page_is_current():
    assert api_page.PAGE.read_text() == api_page.page(), "run `make api`"
