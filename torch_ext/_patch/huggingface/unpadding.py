"""Drops a transformers model's padding before its first layer, and restores it after the last.

The model's own `forward` still runs. Hooks on its layers find the call's layout among the keyword
arguments, so nothing is kept between calls.
"""

from typing import Any

from torch import Tensor
from torch.nn import Module

from torch_ext._patch.huggingface.attention import LAYOUT
from torch_ext._patch.huggingface.stack import Stack
from torch_ext._patch.layout import Layout

# The attributes that hold the handles. A pickled handle also keeps new hooks from taking its id.
_PACKS, _SPREADS = "_torch_ext_packs", "_torch_ext_spreads"


def add_hooks(stack: Stack) -> None:
    for layer in stack.layers:
        if _PACKS not in vars(layer):
            handle = layer.register_forward_pre_hook(_pack, prepend=True, with_kwargs=True)
            vars(layer)[_PACKS] = handle
    if (last := stack.last_packed) is not None:
        vars(last)[_SPREADS] = last.register_forward_hook(_spread, with_kwargs=True)


def has_hooks(stack: Stack) -> bool:
    layers, last = stack.layers, stack.last_packed
    if last is not None and not any(hook is _spread for hook in last._forward_hooks.values()):
        return False
    return all(any(hook is _pack for hook in each._forward_pre_hooks.values()) for each in layers)


def remove_hooks(model: Module) -> None:
    for module in model.modules():
        for name in (_PACKS, _SPREADS):
            if name in vars(module):
                vars(module).pop(name).remove()


def _pack(layer: Module, args: Any, kwargs: Any) -> Any:
    """Before each layer. Stored models name this function."""
    layout: Layout | None = kwargs.get(LAYOUT)
    if layout is None or layout.real_tokens is None:
        return None
    hidden, *others = args
    if layout.is_padded(hidden):
        hidden = layout.pack(hidden)
    elif hidden.shape[:2] != (1, layout.real_tokens.shape[0]):
        raise RuntimeError(
            f"patch: with unpad=True a layer must get every token, but got {list(hidden.shape)}, "
            "as under sequence parallelism. Call torch_ext.unpatch, and patch without unpad."
        )
    if (rotations := kwargs.get("position_embeddings")) is not None:
        kwargs = kwargs | {"position_embeddings": tuple(layout.pack(each) for each in rotations)}
    return (hidden, *others), kwargs


def _spread(module: Module, args: Any, kwargs: Any, output: Any) -> Any:
    """After the last layer, or their stack. Stored models name this function."""
    layout: Layout | None = kwargs.get(LAYOUT)
    if layout is None or layout.real_tokens is None:
        return None
    if isinstance(output, Tensor):
        return layout.spread(output)
    output.last_hidden_state = layout.spread(output.last_hidden_state)
    return output


def spread_outputs(outputs: Any, layout: Layout) -> None:
    """Gives all of a model's outputs their padded shapes, with zeros at the padding."""
    assert layout.visible is not None

    def spread(hidden: Tensor) -> Tensor:
        if not layout.is_padded(hidden):
            return layout.spread(hidden)
        return hidden.where(visible.to(hidden.device), 0)  # A final norm may have added its bias.

    visible, last = layout.visible[..., None], outputs.last_hidden_state
    outputs.last_hidden_state = spread(last)
    if (states := outputs.get("hidden_states")) is not None:
        outputs.hidden_states = tuple(
            outputs.last_hidden_state if each is last else None if each is None else spread(each)
            for each in states
        )
    if (logits := outputs.get("router_logits")) is not None:
        outputs.router_logits = tuple(layout.spread(each[None]).flatten(0, 1) for each in logits)
