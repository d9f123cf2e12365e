"""`patch`: makes an existing model run our operators, and reports on it."""

import re
from collections import Counter
from dataclasses import dataclass

import torch
from torch.nn import Module

from torch_ext import nn
from torch_ext._ops.lstm.dynamo import allow_tracing
from torch_ext._patch.classes import SkipReasons, is_from_transformers, swap_class

_DROP_INS: dict[type[Module], type[Module]] = {
    torch.nn.MultiheadAttention: nn.MultiheadAttention,
    torch.nn.LSTM: nn.LSTM,
    torch.nn.RMSNorm: nn.RMSNorm,
}


@dataclass(frozen=True, repr=False)
class Report:
    """What `patch` returns. Printing it gives a summary, in which a stack's layers share a line.

    Modules go by their names in `named_modules()`. One that we have no operator for is not listed.

    Attributes:
        patched (list of str): The modules that now run our operators.
        skipped (dict from str to str): The modules that were left as they are, each with its
            reason.

    Example:
        >>> model = torch.nn.ModuleDict({"a": torch.nn.RMSNorm(8), "b": torch.nn.RMSNorm(8)})
        >>> model.b.forward = lambda x: x
        >>> report = torch_ext.patch(model)
        >>> report.patched, report.skipped
        (['a'], {'b': 'its forward has been replaced on the instance'})
    """

    patched: list[str]
    skipped: dict[str, str]  # The reason for each.

    def __repr__(self) -> str:
        lines = [f"torch_ext.patch: {len(self.patched)} patched, {len(self.skipped)} skipped"]
        entries = [("patched", name, "") for name in self.patched]
        entries += [("skipped", name, f": {reason}") for name, reason in self.skipped.items()]
        # The layers of a stack share a line.
        keys = [(verb, re.sub(r"\b\d+\b", "*", name), reason) for verb, name, reason in entries]
        names = {key: name for key, (_, name, _) in zip(keys, entries, strict=True)}
        for key, count in Counter(keys).items():
            verb, pattern, reason = key
            subject = f"{pattern} ({count})" if count > 1 else names[key] or "the model itself"
            lines.append(f"  {verb} {subject}{reason}")
        return "\n".join(lines)


def patch(model: Module) -> Report:
    """Makes `model` run our operators wherever they compute the same thing.

    It works in place, and a second call changes nothing. Every module stays the object that it was,
    with its parameters, hooks and `state_dict` keys.

    Args:
        model (Module): Any module. Its `MultiheadAttention`, `LSTM` and `RMSNorm` modules are
            patched, and so are the attention, RMSNorm, gated MLPs and experts of transformers
            models.

    Returns:
        A `Report` of what was patched, and why anything was skipped.

    Example:
        >>> torch_ext.patch(torch.nn.TransformerDecoderLayer(64, 4))
        torch_ext.patch: 2 patched, 0 skipped
          patched self_attn
          patched multihead_attn
    """
    if not isinstance(model, Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, but is {type(model).__name__}")
    reasons: SkipReasons = {}
    for module in model.modules():
        for original, drop_in in _DROP_INS.items():
            if isinstance(module, original):
                reasons[id(module)] = swap_class(module, drop_in, original)
    if any(isinstance(module, nn.LSTM) for module in model.modules()):
        allow_tracing(nn.LSTM)
    if any(map(is_from_transformers, model.modules())):
        from torch_ext._patch import huggingface  # transformers is optional

        reasons = huggingface.patch(model) | reasons

    named = {name: reasons[id(m)] for name, m in model.named_modules() if id(m) in reasons}
    return Report(
        [name for name, reason in named.items() if reason is None],
        {name: reason for name, reason in named.items() if reason is not None},
    )
