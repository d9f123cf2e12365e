"""Megatron-Core's convention: a weight's gradient is added straight into its `main_grad` buffer."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from torch_ext._extension import ops
from torch_ext._ops.common.autograd import Context


def add_to_main_grad(ctx: Context, grad_type: torch.dtype | None, *product: Any) -> Tensor | None:
    """Adds `grouped_weight_grad(*product)` for `ctx.parameter`, the Function's second input.

    Returns that input's gradient for autograd: Megatron's hook needs one, and then ignores it.
    """
    weight = ctx.parameter
    has_hook = hasattr(weight, "grad_added_to_main_grad")
    if torch.compiler.is_dynamo_compiling():
        ops.add_to_main_grad_.default(weight.main_grad, weight, *product)
        # The flag was set in forward. If it has been cleared since, the hook adds these zeros.
        return torch.zeros_like(weight) if has_hook else None

    if not _is_wanted(ctx.next_functions[1][0]):
        return None
    with torch.no_grad():
        ops.grouped_matmul_add_.default(weight.main_grad, *product)
    if not has_hook:
        return None
    weight.grad_added_to_main_grad = True
    if torch.is_grad_enabled():
        # With create_graph=True, a penalty on a placeholder without a graph would add nothing.
        gradient: Tensor = ops.grouped_weight_grad.default(*product, False)
        if (node := gradient.zero_().grad_fn) is not None:
            node.register_prehook(_refuse_derivative)
        return gradient
    make = torch.zeros_like if getattr(weight, "zero_out_wgrad", False) else torch.empty_like
    return make(weight, dtype=grad_type)


def _refuse_derivative(_: object) -> NoReturn:
    raise RuntimeError(
        "grouped_matmul: the gradient of a weight that has a main_grad cannot be differentiated: "
        "it went into that buffer, and autograd got only a placeholder"
    )


def _is_wanted(node: Node) -> bool:
    """Whether the running backward pass asks for the gradient that goes to `node`.

    `ctx.needs_input_grad` is fixed in forward, so it knows nothing of the pass's `inputs`.
    """
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # PyTorch's answer for a leaf whose gradient autograd.grad is to return
        return True


@torch.library.custom_op(
    "torch_ext::add_to_main_grad_",
    mutates_args=("main_grad",),
    tags=(torch.Tag.cudagraph_unsafe,),  # a CUDA graph would replay the first answer
)
def _add_if_wanted(
    main_grad: Tensor,
    weight: Tensor,
    x: Tensor,
    dy: Tensor,
    group_ends: Tensor,
    allow_trailing: bool,
) -> None:
    """A compiled backward is traced once for all passes, so it must ask inside an op."""
    # An op runs below autograd, which is needed to find a leaf's node.
    with torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False):
        is_wanted = not weight.requires_grad or _is_wanted(get_gradient_edge(weight).node)
    if is_wanted:
        ops.grouped_matmul_add_.default(main_grad, x, dy, group_ends, allow_trailing)
