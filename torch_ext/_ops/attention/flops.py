"""What FlopCounterMode counts for our ops.

As in PyTorch: two for each multiply-add of a matrix product, with no discount for masks or lengths.
Each formula takes its op's arguments, with shapes in place of tensors.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch_ext._extension import ops
from torch_ext._late_imports import when_imported
from torch_ext._ops.attention.autograd import BlockInputs

Shape = Sequence[int]


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:3]) * key[2] * (key[3] + value[3])


def _attention_backward(*arguments: Any, **_: Any) -> int:
    """The scores again, and two gradients for each product."""
    query, key, value = arguments[4:7]
    flops: int = 2 * math.prod(query[:3]) * key[2] * (3 * key[3] + 2 * value[3])
    return flops


def _block_products(inputs: Sequence[Any], options: Sequence[Any]) -> tuple[dict[str, int], int]:
    """Each projection by its weight's name, and one of the products between queries and keys."""
    shapes: Any = BlockInputs(*inputs)
    memory = shapes.input if shapes.memory is None else shapes.memory
    sources = {"in_weight": shapes.input, "memory_weight": memory, "out_weight": shapes.input}
    projections = {
        name: 0 if weight is None else 2 * math.prod(source) * weight[0]
        for name, source in sources.items()
        for weight in [getattr(shapes, name)]
    }
    is_batch_first = options[7]
    return projections, 2 * math.prod(shapes.input) * memory[1 if is_batch_first else 0]


def _block(inputs: Sequence[Any], *options: Any, **_: Any) -> int:
    projections, scores = _block_products(inputs, options)
    return sum(projections.values()) + 2 * scores


def _block_backward(
    grad_out: Shape, saved: Any, wanted: int, inputs: Sequence[Any], *options: Any, **_: Any
) -> int:
    projections, scores = _block_products(inputs, options)
    wants = {name for i, name in enumerate(BlockInputs._fields) if wanted >> i & 1}
    weight_grads = sum(flops for name, flops in projections.items() if name in wants)
    input_grads = projections["out_weight"]
    input_grads += projections["in_weight"] if wants & {"input", "gamma", "beta"} else 0
    input_grads += projections["memory_weight"] if "memory" in wants else 0
    return weight_grads + input_grads + 5 * scores


def _lstm_products(input: Shape, weights: Sequence[Shape]) -> int:
    return 2 * input[0] * input[1] * sum(math.prod(shape) for shape in weights if len(shape) == 2)


def _lstm(
    input: Shape, h_0: Shape, c_0: Shape, weights: Sequence[Shape], *_: Any, **__: Any
) -> int:
    return _lstm_products(input, weights)


def _lstm_backward(*arguments: Any, **_: Any) -> int:
    input, _h_0, _c_0, weights, _lengths, _layers, is_bidirectional = arguments[:7]
    wants_input_grad = arguments[-1]
    spared = [] if wants_input_grad else weights[:1] * (2 if is_bidirectional else 1)
    return 2 * _lstm_products(input, weights) - _lstm_products(input, spared)


def _grouped(x: Shape, other: Shape, *_: Any, **__: Any) -> int:
    """`other` is the weight, `[G, K, N]`, or the gradient of the output, `[T, N]`."""
    return 2 * math.prod(x) * other[-1]


def _grouped_add(grad: Shape, x: Shape, dy: Shape, *_: Any, **__: Any) -> int:
    return _grouped(x, dy)


@when_imported("torch.utils.flop_counter")
def _register(flop_counter: ModuleType) -> None:
    for op, formula in (
        (ops.attention_forward, _attention),
        (ops.attention_backward, _attention_backward),
        (ops.attention_block_forward, _block),
        (ops.attention_block_backward, _block_backward),
        (ops.lstm_forward, _lstm),
        (ops.lstm_backward, _lstm_backward),
        (ops.grouped_matmul_forward, _grouped),
        (ops.grouped_weight_grad, _grouped),
        (ops.grouped_matmul_add_, _grouped_add),
    ):
        flop_counter.register_flop_formula(op)(formula)
