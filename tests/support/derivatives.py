"""A case as a function of its variables, which is what PyTorch's tools for derivatives take."""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from tests.support.case import DROPOUT_SEED


def of_variables(case, device, *, reference=False):
    """The function, which returns the differentiable outputs, and fresh leaves to give it.

    With `reference` it is the case's reference, on the CPU, with the dropout masks of `device`.
    """
    masks = case.recover_masks(device) if reference and case.recover_masks else {}
    call = partial(case.reference, **masks) if reference else case.ours
    operands = case.place("cpu" if reference else device)
    arguments = case.arguments(operands)

    def function(*variables):
        torch.manual_seed(DROPOUT_SEED)
        outputs = tree_leaves(call(**arguments | dict(zip(case.variables, variables, strict=True))))
        return tuple(out for i, out in enumerate(outputs) if f"grad_output{i}" in operands)

    return function, tuple(arguments[name] for name in case.variables)
