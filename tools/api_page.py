"""`make api` writes docs/api.md from the docstrings of the public names.

A docstring opens with prose, and goes on with sections in torchvision's style: `Args:` and
`Attributes:` list `name (type): meaning`, `Returns:` holds prose and may end with such a list, and
`Example:` is a doctest in which `torch` and `torch_ext` are already imported.
"""

import inspect
import re
import textwrap
import typing
from pathlib import Path
from typing import Any, NamedTuple

import torch_ext
from torch_ext._patch import Report

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

INTRODUCTION = """\
# API

`make api` writes this page from the docstrings. The examples assume `import torch, torch_ext`.
The types are those outside autocast. [Rules for every op](conventions.md) covers autocast, strides,
masks, dropout and errors."""

NAMESPACES = {
    "torch_ext.functional": torch_ext.functional,
    "torch_ext.nn": torch_ext.nn,
    "torch_ext": torch_ext,
    "torch_ext.integrations.apex": torch_ext.integrations.apex,
    "torch_ext.raw": torch_ext.raw,
}


class Field(NamedTuple):
    name: str
    type: str
    meaning: str


def members(namespace: str) -> dict[str, Any]:
    """What a namespace makes public, by its name below `torch_ext`. Modules bring `forward`."""
    module, found = NAMESPACES[namespace], {}
    for name in sorted(module.__all__, key=lambda name: name.replace("_forward", "").lower()):
        member, title = getattr(module, name), f"{namespace}.{name}".removeprefix("torch_ext.")
        if not inspect.ismodule(member):
            found[title] = member
        if hasattr(member, "forward"):
            found[f"{title}.forward"] = member.forward
        if member is torch_ext.patch:
            found["Report"] = Report
    return found


def signature(member: Any) -> inspect.Signature | None:
    """Without `self` or annotations. None for what users do not call."""
    if member is Report or not callable(member):
        return None
    function = member.__init__ if inspect.isclass(member) else member
    # torch.nn.LSTM takes *args, and names them only in an overload.
    function = next(iter(typing.get_overloads(function)), function)
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    )


def sections(member: Any) -> dict[str, str]:
    """By title, with "" for the opening prose. An inherited docstring does not count."""
    text = inspect.cleandoc(member.__doc__ or "")
    parts = ["", *re.split(r"^(Args|Attributes|Returns|Example):\n", text, flags=re.MULTILINE)]
    bodies = (textwrap.dedent(body).strip() for body in parts[1::2])
    return dict(zip(parts[::2], bodies, strict=True))


def split_fields(section: str) -> tuple[str, list[Field]]:
    """A section's leading prose, and the `name (type): meaning` entries after it."""
    prose, *parts = re.split(r"^(\w+) \((.+?)\):\s", section, flags=re.MULTILINE)
    entries = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return prose.strip(), [
        Field(name, kind, " ".join(rest.split())) for name, kind, rest in entries
    ]


def link(title: str) -> str:
    return f"[`{title}`](#{title.replace('.', '').lower()})"


def table(heading: str, fields: list[Field]) -> str:
    rows = [f"| `{name}` | {kind} | {meaning} |" for name, kind, meaning in fields]
    return "\n".join([f"| {heading} | Type | Meaning |", "|---|---|---|", *rows])


def entry(title: str, member: Any) -> list[str]:
    """The blocks of Markdown under a member's heading."""
    parts, blocks = sections(member), []
    if (parameters := signature(member)) is not None:
        call = textwrap.fill(f"{title}{parameters}", 100, subsequent_indent="    ")
        blocks.append(f"```text\n{call}\n```")
    blocks.append(parts[""])
    for section, heading in {"Args": "Argument", "Attributes": "Attribute"}.items():
        if section in parts:
            blocks.append(table(heading, split_fields(parts[section])[1]))
    if "Returns" in parts:
        prose, fields = split_fields(parts["Returns"])
        blocks += [f"**Returns:** {prose}", *([table("Result", fields)] if fields else [])]
    if "Example" in parts:
        blocks.append(f"```pycon\n{parts['Example']}\n```")
    return blocks


def page() -> str:
    blocks, first_titles = [INTRODUCTION], {}
    for namespace, module in NAMESPACES.items():
        found = members(namespace)
        index = ",\n".join(link(title) for title in found if not title.endswith(".forward"))
        blocks += [f"## `{namespace}`", inspect.getdoc(module), index]
        for title, member in found.items():
            blocks.append(f"{'####' if title.endswith('.forward') else '###'} `{title}`")
            first = first_titles.setdefault(member, title)
            blocks += entry(title, member) if first == title else [f"The same as {link(first)}."]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
