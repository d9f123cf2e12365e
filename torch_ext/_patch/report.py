"""What `patch` did, and what the user gains by it."""

import re
from collections import Counter
from dataclasses import dataclass, field

_NOTHING_KNOWN = (
    "  the model has no module that we have an operator for: torch.nn's MultiheadAttention, LSTM, "
    "RMSNorm or transformer layers, or those of a transformers model"
)


@dataclass(frozen=True, repr=False)
class Report:
    """What `patch` returns. Printing it gives a summary, in which a stack's layers share a line.

    Modules go by their names in `named_modules()`. One that we have no operator for is not listed.

    Attributes:
        patched (list of str): The modules that now run our operators.
        skipped (dict from str to str): The modules that were left as they are, each with its
            reason.
        fallbacks (dict from str to str): The patched modules that will only call PyTorch, on the
            device and in the type that their weights have now, each with its reason.
        unpadded (list of str): The models whose layers run on the real tokens alone.

    Example:
        >>> model = torch.nn.ModuleDict({"a": torch.nn.RMSNorm(8), "b": torch.nn.RMSNorm(8)})
        >>> model.b.forward = lambda x: x
        >>> report = torch_ext.patch(model)
        >>> report.patched, report.skipped
        (['a'], {'b': 'its forward has been replaced on the instance'})
    """

    patched: list[str]
    skipped: dict[str, str]
    fallbacks: dict[str, str] = field(default_factory=dict)
    unpadded: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [f"torch_ext.patch: {len(self.patched)} patched, {len(self.skipped)} skipped"]
        entries = [
            ("patched", name, f", but {self.fallbacks[name]}" if name in self.fallbacks else "")
            for name in self.patched
        ]
        entries += [("unpadded", name, "") for name in self.unpadded]
        entries += [("skipped", name, f": {reason}") for name, reason in self.skipped.items()]
        if not entries:
            lines.append(_NOTHING_KNOWN)
        # The layers of a stack share a line.
        keys = [(verb, re.sub(r"\b\d+\b", "*", name), reason) for verb, name, reason in entries]
        names = {key: name for key, (_, name, _) in zip(keys, entries, strict=True)}
        for key, count in Counter(keys).items():
            verb, pattern, reason = key
            subject = f"{pattern} ({count})" if count > 1 else names[key] or "the model itself"
            lines.append(f"  {verb} {subject}{reason}")
        return "\n".join(lines)
