"""Lets torch.compile trace our LSTM module, and changes nothing for PyTorch's own RNNs."""

import functools
import importlib
from typing import Any


@functools.cache
def allow_tracing(module_type: type) -> None:
    """Dynamo stops at any instance of torch.nn.LSTM unless its setting `allow_rnn` is on.

    Ours has to be such an instance, since models look for one, and the setting would change how
    PyTorch's own RNNs compile. So it is on just while Dynamo wraps a `module_type`.
    """
    try:
        builder = importlib.import_module("torch._dynamo.variables.builder")
        wrap_module, config = builder.VariableBuilder.wrap_module, builder.config
        config.allow_rnn  # noqa: B018
    except (ImportError, AttributeError):
        return  # These names are private. Without them, the worst is a graph break.

    def wrap(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(value, module_type):
            return wrap_module(self, value, *args, **kwargs)
        with config.patch(allow_rnn=True):
            return wrap_module(self, value, *args, **kwargs)

    builder.VariableBuilder.wrap_module = wrap
