"""The functions that models build their graphs with.

Shapes that come from a file are checked where its weights are bound. The assertions here catch a model's own mistakes.
"""

import math
from collections.abc import Callable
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


def _limit(ids: Tensor) -> int:
    assert ids.limit
    return ids.limit


def parameter(weight: Weight, width: int) -> Tensor:
    assert len(weight.shape) == 1 and width % weight.shape[0] == 0
    return Tensor(ops.Parameter(weight), (), None, (width,))


def gather(table: Weight, rows: Tensor) -> Tensor:
    count, width = table.shape
    assert _limit(rows) <= count
    return Tensor(ops.Gather(table), (rows,), rows.axis, (*rows.shape, width))


def pool(x: Tensor, *, first: bool) -> Tensor:
    assert x.axis is Axis.ROWS
    return Tensor(ops.Pool(first), (x,), Axis.OUTPUTS, x.shape)


def part(x: Tensor, start: int, width: int) -> Tensor:
    assert x.axis and 0 <= start < start + width <= x.shape[-1]
    return Tensor(ops.Slice(start), (x,), x.axis, (*x.shape[:-1], width))


def view(x: Tensor, *shape: int) -> Tensor:
    assert math.prod(shape) == x.size
    return Tensor(ops.View(), (x,), x.axis, shape)


def elementwise(function: Callable[..., Expression], *inputs: Tensor) -> Tensor:
    first = inputs[0]
    forms = (first.axis, first.shape), (None, first.shape[-1:]), (first.axis, (*first.shape[:-1], 1))
    assert first.axis and all((x.axis, x.shape) in forms for x in inputs)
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


def top_k(scores: Tensor, count: int) -> Tensor:
    assert scores.axis and len(scores.shape) == 1 and 0 < count <= scores.size
    return Tensor(ops.TopK(), (scores,), scores.axis, (count,))


def expert_matmul(x: Tensor, weight: Weight, chosen: Tensor, *, round_activations: bool) -> Tensor:
    experts, outputs, inputs = weight.shape
    assert _limit(chosen) <= experts and x.axis is chosen.axis and x.shape in ((inputs,), (chosen.size, inputs))
    return Tensor(ops.ExpertMatMul(weight, round_activations), (x, chosen), x.axis, (chosen.size, outputs))


def mix(y: Tensor, chosen: Tensor) -> Tensor:
    assert isinstance(chosen.op, ops.TopK) and y.axis is chosen.axis and y.shape[:-1] == chosen.shape
    return Tensor(ops.Mix(), (y, *chosen.inputs, chosen), y.axis, y.shape[1:])


def rope(x: Tensor, op: ops.Rope) -> Tensor:
    assert x.axis is Axis.ROWS and len(x.shape) == 2 and 0 < 2 * len(op.frequencies) <= x.shape[1]
    return Tensor(op, (x,), x.axis, x.shape)


def cached(k: Tensor, v: Tensor, window: int | None = None, cache_type: str = "F16", *, causal: bool = True) -> Tensor:
    (heads, key_width), (value_heads, value_width) = k.shape, v.shape
    assert k.axis is v.axis is Axis.ROWS and heads == value_heads
    cache = ops.KeyValueCache(heads, key_width, value_width, tensor_type(cache_type), window, causal)
    return Tensor(ops.CacheWrite(cache), (k, v), Axis.ROWS, (0,))


def attention(q: Tensor, written: Tensor, scale: float, sinks: Tensor | None = None) -> Tensor:
    """`written` is a result of `cached`, which several layers may share."""
    assert isinstance(written.op, ops.CacheWrite)
    (heads, width), cache = q.shape, written.op.cache
    assert q.axis is Axis.ROWS and width == cache.key_width and heads % cache.heads == 0
    assert not sinks or (sinks.axis, sinks.shape) == (None, (heads,))
    inputs = (q, written, sinks) if sinks else (q, written)
    return Tensor(ops.Attention(cache, scale), inputs, Axis.ROWS, (heads, cache.value_width))


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor) -> Tensor:
    inputs, (heads, _), (key_heads, _) = (q, k, v, decay, rate), v.shape, k.shape
    assert q.shape == k.shape and decay.shape == rate.shape == (heads,) and heads % key_heads == 0
    assert all(each.axis is Axis.ROWS for each in inputs)
    return Tensor(ops.DeltaRule(), inputs, Axis.ROWS, v.shape)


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
    every_row = set(in_order(n for n in nodes if not isinstance(n.op, ops.RowOp)))
    selected: dict[Tensor, Tensor] = {}
    for node in nodes:
        if node.axis is None or isinstance(node.op, ops.CacheWrite):
            selected[node] = node
        elif node in every_row:
            selected[node] = Tensor(ops.Select(), (node,), Axis.OUTPUTS, node.shape)
        else:
            selected[node] = replace(node, inputs=tuple(selected[each] for each in node.inputs), axis=Axis.OUTPUTS)
    return selected[x]
