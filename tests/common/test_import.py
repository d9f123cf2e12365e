"""`import torch_ext` is quick, and changes nothing outside the package."""

import ast
import re
from pathlib import Path

import pytest

import torch_ext
from tests.support.observe import run_python


def test_the_import_leaves_the_rest_of_the_process_alone():
    run = run_python("""
        import sys, torch
        finders, hooks = list(sys.meta_path), list(sys.path_hooks)
        import torch_ext
        assert (sys.meta_path, sys.path_hooks) == (finders, hooks)

        x = torch.ones(3, 2, 4, requires_grad=True)
        for model in (torch.nn.RMSNorm(4), torch.nn.MultiheadAttention(4, 2, dropout=0.5)):
            torch_ext.patch(model)
        model(x, x, x, need_weights=False)[0].sum().backward()
        print(sorted({"transformers", "torch._dynamo", "torch._inductor"} & set(sys.modules)))
    """)
    assert (run.stdout, run.stderr) == ("[]\n", "")


@pytest.mark.parametrize(
    "first_use",
    [
        "model = torch_ext.nn.LSTM(8, 4)",
        "model = torch.nn.LSTM(8, 4); torch_ext.patch(model)",
        "model = torch.load('tests/stored/v1/lstm.pt', weights_only=False)",
    ],
    ids=["constructed", "patched", "unpickled"],
)
def test_dynamo_is_changed_only_for_our_lstm_and_only_once_there_is_one(first_use):
    run = run_python(f"""
        import torch
        from torch._dynamo.variables.builder import VariableBuilder

        before = VariableBuilder.wrap_module
        import torch_ext
        assert VariableBuilder.wrap_module is before

        {first_use}
        torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(torch.ones(3, 2, 8))
        assert not torch._dynamo.config.allow_rnn
    """)
    assert run.returncode == 0, run.stderr


def names_read_on_import(node):
    """Dotted names outside the bodies of functions, whose decorators and defaults do count."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Attribute):
        yield ast.unparse(node)
    elif isinstance(node, ast.FunctionDef):
        for child in (node.args, *node.decorator_list):
            yield from names_read_on_import(child)
    elif not isinstance(node, ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from names_read_on_import(child)


def test_no_private_name_of_pytorchs_can_break_the_import():
    files = list(Path(torch_ext.__file__).parent.rglob("*.py"))
    names = {name for file in files for name in names_read_on_import(ast.parse(file.read_text()))}
    assert "torch.autograd.Function" in names
    assert [name for name in names if re.match(r"torch\b.*\._(?!_)", name)] == []


def test_the_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+", torch_ext.__version__)
