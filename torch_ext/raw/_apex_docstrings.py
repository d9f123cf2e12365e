"""Docstrings for the generated entry points of Apex's attention block, from one glossary."""

import textwrap
from collections.abc import Iterable

_SIZES = (
    "Below, Sq and Sk are the numbers of queries and keys, B is the batch, E the width and H the "
    "heads. The inputs and weights share one type: fp16, bf16, fp32 or fp64."
)

# For each argument of a forward pass: its type, its meaning, and its value in the examples.
_ARGUMENTS = {
    "use_mask": ("bool", "Whether `pad_mask` applies.", "False"),
    "use_time_mask": ("bool", "If True, `pad_mask` is `[Sq, Sk]`.", "False"),
    "is_training": ("bool", "False turns dropout off.", "True"),
    "heads": ("int", "H, which must divide E.", "4"),
    "x": ("Tensor", "The input, `[Sq, B, E]`.", "torch.randn(10, 2, 64)"),
    "xq": ("Tensor", "The queries' input, `[Sq, B, E]`.", "torch.randn(10, 2, 64)"),
    "xkv": ("Tensor", "The keys' and values' input, `[Sk, B, E]`.", "torch.randn(12, 2, 64)"),
    "gamma": ("Tensor", "The layer norm's weight, `[E]`. It may be fp32.", "torch.ones(64)"),
    "beta": ("Tensor", "The layer norm's bias, `[E]`. It may be fp32.", "torch.zeros(64)"),
    "Wqkv": ("Tensor", "`[3E, E]`, with rows ordered as `[H, 3, E / H]`.", "torch.randn(192, 64)"),
    "Wq": ("Tensor", "The queries' projection, `[E, E]`.", "torch.randn(64, 64)"),
    "Wkv": ("Tensor", "`[2E, E]`, with rows ordered as `[H, 2, E / H]`.", "torch.randn(128, 64)"),
    "Wo": ("Tensor", "The output projection, `[E, E]`.", "torch.randn(64, 64)"),
    "bqkv": ("Tensor", "The bias of `Wqkv`, `[3E]`, in the same order.", "torch.zeros(192)"),
    "bo": ("Tensor", "The bias of `Wo`, `[E]`.", "torch.zeros(64)"),
    "pad_mask": ("Tensor or None", "`[B, Sk]`, in bool or uint8: **non-zero hides**.", "None"),
    "p": ("float", "The dropout rate, from 0 to 1.", "0.1"),
}
_WITH_ADDITIVE_MASK = {
    "use_time_mask": "Ignored.",
    "pad_mask": "`[B, Sk]`, in fp32 or the type of `x`. It is added to the scores.",
}

# In the order in which every forward pass returns those that it has.
_RESULTS = {
    "normed": "The layer norm's output, `[Sq, B, E]`.",
    "mean": "The layer norm's means, `[Sq * B]`, in fp32 (fp64 for fp64).",
    "invvar": "Its inverse standard deviations, likewise.",
    "qkv": "The projected queries, keys and values, `[Sq, B, 3E]`.",
    "q": "The projected queries, `[Sq, B, E]`.",
    "kv": "The projected keys and values, `[Sk, B, 2E]`.",
    "scores": "The scaled scores before the mask, `[B * H, Sq, Sk]`.",
    "P": "The probabilities before dropout, `[B * H, Sq, Sk]`.",
    "Pd": "The probabilities after dropout, `[B * H, Sq, Sk]`.",
    "M": "Their dropout mask: uint8 with 1 for kept, or outside training int8 and all ones.",
    "context": "The input of the output projection, `[Sq, B * H, E / H]`.",
    "M2": "The mask of the dropout before the residual, `[Sq, B, E]`, of the type of `M`.",
    "out": "The block's output, `[Sq, B, E]`.",
}


def forward_docstring(name: str, arguments: list[str], results: list[str]) -> str:
    block = "cross-attention" if "xkv" in arguments else "self-attention"
    if "gamma" in arguments:
        block += ", with a layer norm before it, and dropout and a residual after it"
    elif "bqkv" in arguments:
        block += " with biases" + (" and an additive mask" if "scores" in results else "")
    meanings = {argument: _ARGUMENTS[argument][1] for argument in arguments}
    meanings |= _WITH_ADDITIVE_MASK if "scores" in results else {}
    return _docstring(
        f"Apex's {block}.\n\n{textwrap.fill(_SIZES, 96)}",
        Args=(f"{each} ({_ARGUMENTS[each][0]}): {meanings[each]}" for each in arguments),
        Returns=[
            "A list of these, in the type of the inputs unless another is given.",
            *(f"{each} (Tensor): {_RESULTS[each]}" for each in results),
        ],
        Example=[
            *_example_of_forward(name, arguments, results),
            ">>> out.shape",
            "torch.Size([10, 2, 64])",
        ],
    )


def backward_docstring(name: str, arguments: list[str], gradients_of: list[str]) -> str:
    forward = name.replace("_backward", "_forward")
    given = ["use_mask", "use_time_mask", "is_training", "heads", *gradients_of, "pad_mask", "p"]
    returned = [each for each in _RESULTS if each in arguments or each == "out"]
    described = {each: f"({_ARGUMENTS[each][0]}): As given to forward." for each in given}
    described |= dict.fromkeys(returned, "(Tensor): As returned by forward.")
    described["dout"] = "(Tensor): The gradient of `out`, with its shape and type."
    described["pad_mask"] = "(Tensor or None): The mask that forward applied, if any."
    gradients = ", ".join(f"d{each}" for each in gradients_of)
    return _docstring(
        f"The backward pass of `{forward}`.",
        Args=(f"{each} {described[each]}" for each in arguments),
        Returns=[f"`[{gradients}]`, each with the shape and type of its input."],
        Example=[
            *_example_of_forward(forward, given, returned),
            ">>> dout = torch.ones_like(out)",
            *_example_call(name, arguments, gradients),
            f">>> d{gradients_of[0]}.shape",
            "torch.Size([10, 2, 64])",
        ],
    )


def _example_of_forward(name: str, arguments: list[str], results: list[str]) -> list[str]:
    tensors = [each for each in arguments if _ARGUMENTS[each][0] == "Tensor"]
    others = [each for each in arguments if each not in tensors]
    return [
        f">>> {', '.join(others)} = {', '.join(_ARGUMENTS[each][2] for each in others)}",
        *(f">>> {each} = {_ARGUMENTS[each][2]}" for each in tensors),
        *_example_call(name, arguments, ", ".join(results)),
    ]


def _example_call(name: str, arguments: list[str], results: str) -> list[str]:
    return [f">>> {results} = torch_ext.raw.{name}(", f"...     {', '.join(arguments)}", "... )"]


def _docstring(opening: str, **sections: Iterable[str]) -> str:
    blocks = ("\n    ".join([f"{title}:", *lines]) for title, lines in sections.items())
    return "\n\n".join([opening, *blocks])
