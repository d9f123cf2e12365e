"""Two things that torch.compile has to be told about our ops. Neither changes any other op."""

import functools
from types import ModuleType
from typing import Any

import torch

from torch_ext._late_imports import when_imported
from torch_ext.nn import LSTM


@when_imported("torch._dynamo.variables.builder")
def _admit_our_lstm(builder: ModuleType) -> None:
    """Dynamo stops at any instance of torch.nn.LSTM unless its setting `allow_rnn` is on.

    Ours has to be such an instance, since models look for one, and the setting would change how
    PyTorch's own RNNs compile. So it is on just while Dynamo takes in one of ours.
    """
    wrap_module = getattr(getattr(builder, "VariableBuilder", None), "wrap_module", None)
    config = getattr(builder, "config", None)
    if wrap_module is None or config is None or not hasattr(config, "allow_rnn"):
        return  # A later PyTorch, in which the worst is a graph break.

    def wrap(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(value, LSTM):
            return wrap_module(self, value, *args, **kwargs)
        with config.patch(allow_rnn=True):
            return wrap_module(self, value, *args, **kwargs)

    builder.VariableBuilder.wrap_module = wrap


@when_imported("torch._functorch.partitioners")
def _save_dropout_keys(partitioners: Any) -> None:
    """Makes a compiled forward pass save our dropout keys for backward.

    With an `activation_memory_budget` below 1 the partitioner would rather draw them again, and
    backward would see another mask. At 0 it heeds no mark on a node, so its choice is amended.
    """
    choose = partitioners.choose_saved_values_set

    @functools.wraps(choose)
    def choose_keys_too(joint_graph: torch.fx.Graph, *args: Any, **kwargs: Any) -> Any:
        saved = choose(joint_graph, *args, **kwargs)
        keys = [key for node in joint_graph.nodes for key in _dropout_keys_of(node)]
        return list(dict.fromkeys([*saved, *keys])) if keys else saved

    partitioners.choose_saved_values_set = choose_keys_too


def _dropout_keys_of(node: Any) -> list[Any]:
    """Every op calls them `dropout_key` or `keys`, or `key` where it has no other."""
    if getattr(node.target, "namespace", None) != "torch_ext":
        return []
    named = zip(node.target._schema.arguments, node.args, strict=False)
    return [
        value
        for argument, value in named
        if argument.name in ("dropout_key", "keys", "key")
        and value is not None
        and value.meta["val"].dtype == torch.int64
    ]
