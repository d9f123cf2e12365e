"""The whole attention block, for the modules."""

from torch import Tensor
from torch.nn.functional import linear

from torch_ext._arguments import dropout_keys
from torch_ext._autocast import autocast_type, cast, widen_mask
from torch_ext._autograd import needs_grad
from torch_ext.functional._attention_library import (
    attention_route,
    library_attention,
    may_route_attention,
)
from torch_ext.functional._attention_ops import BlockInputs, attention_block_op


def attention_block(
    op: str,
    inputs: BlockInputs,
    heads: int,
    p: float,
    training: bool,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    is_interleaved: bool = True,
    is_batch_first: bool = False,
) -> Tensor:
    """`op` is the name that messages open with."""
    dtype = autocast_type(inputs.input)
    has_own_residual_type = dtype is not None and inputs.gamma is not None
    if dtype is not None:
        inputs = BlockInputs._make(
            [
                inputs.input if has_own_residual_type else cast(inputs.input, dtype),
                *(cast(tensor, dtype) for tensor in inputs[1:8]),
                inputs.gamma,
                inputs.beta,
                *(widen_mask(mask, dtype) for mask in inputs[10:]),
            ]
        )
    options = (scale, bool(is_causal), is_interleaved, is_batch_first)
    if may_route_attention(inputs.input, p if training else 0) and _is_plain(inputs, heads):
        routed = _attend_elsewhere(op, inputs, heads, *options)
        if routed is not None:
            return routed
    keys = dropout_keys(inputs.input, p, training, uses=2)
    out: Tensor = attention_block_op(*inputs, keys, op, heads, p, *options, has_own_residual_type)
    return out


def _is_plain(inputs: BlockInputs, heads: int) -> bool:
    """No norm and no masks, and nothing for the op to refuse."""
    x, memory = inputs.input, inputs.memory
    if x.dim() != 3 or any(tensor is not None for tensor in inputs[8:]):
        return False
    width = x.shape[2]
    rows = (3 * width if memory is None else width, 2 * width, width)
    shapes = [shape for count in rows for shape in ((count, width), (count,))]
    return (
        all(t is None or t.shape == shape for t, shape in zip(inputs[2:8], shapes, strict=True))
        and all(t is None or (t.dtype, t.device) == (x.dtype, x.device) for t in inputs)
        and (memory is None or (memory.dim() == 3 and memory.shape[2] == width))
        and heads > 0
        and width % heads == 0
    )


def _attend_elsewhere(
    op: str,
    inputs: BlockInputs,
    heads: int,
    scale: float | None,
    is_causal: bool,
    is_interleaved: bool,
    is_batch_first: bool,
) -> Tensor | None:
    """The block around PyTorch's attention, or None if the call stays ours."""
    x, memory = inputs.input, inputs.memory
    size = x.shape[2] // heads

    def split(packed: Tensor, parts: int) -> tuple[Tensor, ...]:
        packed = packed if is_batch_first else packed.transpose(0, 1)
        if is_interleaved:
            each = packed.unflatten(2, (heads, parts, size)).unbind(3)
        else:
            each = packed.unflatten(2, (parts, heads, size)).unbind(2)
        return tuple(part.transpose(1, 2) for part in each)

    # The inputs stand in for their projections, which have their shapes.
    (q,), (k,) = split(x, 1), split(x if memory is None else memory, 1)
    route = attention_route(q, k, k, None, is_causal, scale, needs_grad(*inputs))
    if route is None:
        return None
    route.log(op, x)
    projected = linear(x, inputs.in_weight, inputs.in_bias)
    if memory is None or inputs.memory_weight is None:
        q, k, v = split(projected, 3)
    else:
        (q,) = split(projected, 1)
        k, v = split(linear(memory, inputs.memory_weight, inputs.memory_bias), 2)
    context = library_attention(q, k, v, None, is_causal, scale)
    context = context.transpose(1, 2) if is_batch_first else context.permute(2, 0, 1, 3)
    return linear(context.flatten(2), inputs.out_weight, inputs.out_bias)
