"""The functions that models build their graphs with.

Shapes that come from a file are checked where its weights are bound. The assertions here catch a model's own mistakes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ferrule.formats.tensor_types import tensor_type
from ferrule.graph import ops
from ferrule.graph.expression import Expression
from ferrule.graph.nodes import Tensor, in_order
from ferrule.graph.ops import Axis, Weight, Window


def floats(name: str, *shape: int) -> Tensor:
    return Tensor(ops.Input(name), (), Axis.ROWS, shape)


def ids(name: str, limit: int) -> Tensor:
    return Tensor(ops.Input(name, limit), (), Axis.ROWS, ())


def parameter(weight: Weight, width: int) -> Tensor:
    assert len(weight.shape) == 1 and width % weight.shape[0] == 0
    return Tensor(ops.Parameter(weight), (), None, (width,))


def gather(table: Weight, rows: Tensor) -> Tensor:
    count, width = table.shape
    assert isinstance(rows.op, ops.Input) and rows.op.limit and rows.op.limit <= count
    return Tensor(ops.Gather(table), (rows,), rows.axis, (width,))


def view(x: Tensor, *shape: int) -> Tensor:
    assert math.prod(shape) == x.size
    return Tensor(ops.View(), (x,), x.axis, shape)


def elementwise(function: Callable[..., Expression], *inputs: Tensor) -> Tensor:
    first = inputs[0]
    assert first.axis and all(
        (x.axis, x.shape) in ((first.axis, first.shape), (None, first.shape[-1:])) for x in inputs
    )
    expression = function(*(Expression.input(index) for index in range(len(inputs))))
    return Tensor(ops.Map(expression), inputs, first.axis, first.shape)


def add(x: Tensor, y: Tensor) -> Tensor:
    return elementwise(Expression.__add__, x, y)


def matmul(x: Tensor, weight: Weight, *, round_activations: bool) -> Tensor:
    outputs, inputs = weight.shape
    assert x.axis and x.shape[-1] == inputs
    return Tensor(ops.MatMul(weight, round_activations), (x,), x.axis, (*x.shape[:-1], outputs))


def norm(x: Tensor, gain: Tensor, epsilon: float, *, centred: bool = False) -> Tensor:
    assert x.axis and (gain.axis, gain.shape) == (None, x.shape[-1:])
    return Tensor(ops.Norm(epsilon, centred), (x, gain), x.axis, x.shape)


def rope(x: Tensor, frequencies: Sequence[float], *, interleaved: bool) -> Tensor:
    assert x.axis is Axis.ROWS and len(x.shape) == 2 and 0 < 2 * len(frequencies) <= x.shape[1]
    return Tensor(ops.Rope(tuple(frequencies), interleaved), (x,), x.axis, x.shape)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int | None = None,
    cache_type: str = "F16",
    *,
    causal: bool = True,
) -> Tensor:
    (heads, width), (cache_heads, key_width), (value_heads, value_width) = q.shape, k.shape, v.shape
    assert q.axis is k.axis is v.axis is Axis.ROWS
    assert width == key_width and cache_heads == value_heads and heads % cache_heads == 0 and (causal or not window)
    cache = ops.KeyValueCache(cache_heads, key_width, value_width, tensor_type(cache_type))
    return Tensor(ops.Attention(cache, scale, window, causal), (q, k, v), Axis.ROWS, (heads, value_width))


def _windows(x: Tensor, window: Window) -> int:
    assert x.axis is Axis.ROWS and len(x.shape) == 2 and x.shape[0] % window.stride == 0 and window.after >= 0
    return x.shape[0] // window.stride


def convolve(x: Tensor, weight: Weight, window: Window, *, round_activations: bool) -> Tensor:
    outputs, inputs = weight.shape
    assert inputs == window.taps * x.shape[-1]
    return Tensor(ops.Convolve(weight, round_activations, window), (x,), x.axis, (_windows(x, window), outputs))


def filter_channels(x: Tensor, kernel: Weight, window: Window) -> Tensor:
    (size,) = kernel.shape
    assert size % (window.taps * x.shape[-1]) == 0
    return Tensor(ops.Filter(window), (x, parameter(kernel, size)), x.axis, (_windows(x, window), size // window.taps))


def clip_norm(x: Tensor, groups: int, epsilon: float) -> Tensor:
    assert x.axis is Axis.ROWS and len(x.shape) == 2 and x.shape[1] % groups == 0
    return Tensor(ops.ClipNorm(groups, epsilon), (x,), x.axis, x.shape)


def lstm(gates: Tensor, weight: Weight) -> Tensor:
    steps, width = gates.shape[0], weight.shape[1]
    assert gates.axis is Axis.ROWS and gates.shape == (steps, 4 * width) and weight.shape[0] == 4 * width
    return Tensor(ops.Lstm(weight), (gates,), gates.axis, (steps, width))


def select_outputs(x: Tensor) -> Tensor:
    """The rows of `x` whose result is wanted. Work that only they need is done for them alone."""
    nodes = in_order([x])
    every_row = set(in_order(n for n in nodes if not isinstance(n.op, ops.View | ops.Map | ops.MatMul | ops.Norm)))
    selected: dict[Tensor, Tensor] = {}
    for node in nodes:
        if node.axis is None:
            selected[node] = node
        elif node in every_row:
            selected[node] = Tensor(ops.Select(), (node,), Axis.OUTPUTS, node.shape)
        else:
            selected[node] = replace(node, inputs=tuple(selected[each] for each in node.inputs), axis=Axis.OUTPUTS)
    return selected[x]
