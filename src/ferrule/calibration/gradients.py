"""Each op run backwards on one window: from the gradient of its result to those of its operands.

Gradients only weigh errors against each other, so their products are done in 8 bits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import numpy as np

from ferrule.backends.protocol import Backend
from ferrule.calibration.pieces import Array, Piece, Values, is_sum, operands
from ferrule.formats.decode import dequantize
from ferrule.formats.encode import quantize
from ferrule.formats.recipes import fitted
from ferrule.formats.tensor_types import TENSOR_TYPES
from ferrule.graph import build, ops
from ferrule.graph.expression import Expression
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Weight
from ferrule.layers.derived import Derived, decoded

# (gradient, *operands) -> a gradient for each of the first operands. Those of ids and parameters are None or left out.
Backward = Callable[..., Sequence[Array | None]]
_STRIP = 256  # rows that are transposed at once, which then stay in the cache


class Reverse:
    """Some nodes of a graph, in order, to be run backwards."""

    def __init__(self, nodes: Sequence[Tensor], backend: Backend, threads: int) -> None:
        self._steps = {node: backward(node, backend, threads) for node in reversed(nodes)}
        self._parameters = {
            each: np.resize(decoded(each.op.weight), each.shape)
            for node in nodes
            for each in node.inputs
            if isinstance(each.op, ops.Parameter)
        }

    def __call__(self, values: Values, gradients: Values) -> Iterator[tuple[Tensor, Array, Sequence[Array | None]]]:
        """Yields each node with its whole gradient, and what that adds to its operands'.

        In `gradients`, those of the nodes give way to those of what they read.
        """
        values = values | self._parameters
        for node, step in self._steps.items():
            if (gradient := gradients.pop(node, None)) is not None:
                parts = step(gradient, *map(values.__getitem__, given := operands(node)))
                yield node, gradient, parts
                for each, part in zip(given, parts, strict=False):
                    if part is not None:
                        gradients[each] = gradients[each] + part if each in gradients else part


def backward(node: Tensor, backend: Backend, threads: int) -> Backward:
    given = operands(node)
    match op := node.op:
        case ops.Gather() | ops.TopK():
            return lambda *_: []
        case ops.View():
            return lambda gradient, x: [gradient.reshape(x.shape)]
        case ops.Slice(start):
            after = given[0].shape[-1] - start - node.shape[-1]
            return lambda gradient, x: [np.pad(gradient, [*[(0, 0)] * (x.ndim - 1), (start, after)])]
        case ops.Map(expression):
            return _map(node, expression, backend)
        case ops.MatMul() | ops.ExpertMatMul():
            return _product(node, _transposed(op.weight, threads), backend)
        case ops.Rope():
            return lambda gradient, _: [op.turned(gradient, op.turns(np.arange(len(gradient)), False).conj())]
        case ops.Norm():
            return lambda gradient, x, gain: [_norm(op, gradient * gain, x)]
        case ops.Mix():
            return _mix
        case ops.Attention():
            return partial(_attention, op, threads)
        case ops.Filter(window) if not window.after and (window.stride, window.edges) == (1, "zeros"):
            return lambda gradient, _, kernel: [_causal_filter(window, gradient, kernel)]
        case ops.DeltaRule():
            return _delta_rule
    raise AssertionError(f"no language model has {op}")


def _map(node: Tensor, expression: Expression, backend: Backend) -> Backward:
    if is_sum(node) and node.inputs[1].shape == node.shape:
        return lambda gradient, *_: [gradient, gradient]
    gradient, varying = build.floats("", *node.shape), [i for i, each in enumerate(node.inputs) if each.axis]

    def chained(index: int, given: Expression, *xs: Expression) -> Expression:
        return given * expression.slope(index).substitute(xs)

    slopes = [build.elementwise(partial(chained, i), gradient, *node.inputs) for i in varying]
    piece = Piece(backend, slopes, {node.inputs[i] for i in varying})

    def run(*values: Array) -> list[Array | None]:
        results = piece(dict(zip((gradient, *node.inputs), values, strict=True)).__getitem__)
        found = {i: results[slope] for i, slope in zip(varying, slopes, strict=True)}
        return [
            found[i].sum(axis=-1, keepdims=True) if i in found and each.shape != node.shape else found.get(i)
            for i, each in enumerate(node.inputs)
        ]

    return run


def _transposed(weight: Weight, threads: int) -> Weight:
    rows, columns = weight.shape[-2:]
    kind = fitted(TENSOR_TYPES["Q8_0"], rows)

    def compute() -> Array:
        stored = weight.raw().reshape(-1, rows, weight.type.row_bytes(columns))
        out = np.empty((len(stored), columns, kind.row_bytes(rows)), np.uint8)
        for matrix, turned in zip(stored, out, strict=True):
            for start in range(0, rows, _STRIP):
                part = quantize(dequantize(matrix[start : start + _STRIP], weight.type).T, kind, threads=threads)
                turned[:, kind.row_bytes(start) :][:, : part.shape[1]] = part
        return out if kind.quantized else out.view(kind.dtype)

    return Derived(weight.name, (*weight.shape[:-2], columns, rows), compute, kind, weight)


def _product(node: Tensor, turned: Weight, backend: Backend) -> Backward:
    gradient, ids = build.floats("", *node.shape), node.inputs[1:]
    if ids:
        result = build.expert_matmul(gradient, turned, ids[0], round_activations=True)
    else:
        result = build.matmul(gradient, turned, round_activations=True)
    piece = Piece(backend, [result], ids)

    def run(given: Array, x: Array, *chosen: Array) -> list[Array]:
        found = piece(lambda each: given if each is gradient else chosen[0])[result]
        return [found.sum(axis=1) if found.ndim > x.ndim else found]

    return run


def _norm(op: ops.Norm, gradient: Array, x: Array) -> Array:
    def centred(values: Array) -> Array:
        return values - values.mean(axis=-1, keepdims=True) if op.centred else values

    x, width = centred(x), x.shape[-1]
    inverse = 1 / (np.vecdot(x, x)[..., None] / width + op.epsilon)
    return centred(gradient - x * (np.vecdot(gradient, x)[..., None] * inverse / width)) * np.sqrt(inverse)


def _through_softmax(shares: Array, gradient: Array) -> Array:
    gradient -= np.vecdot(shares, gradient)[..., None]
    return np.multiply(gradient, shares, out=gradient)


def softmax(scores: Array, sink: float = -math.inf) -> Array:
    """In place. A sink takes its share, and has no place in the result."""
    top = np.maximum(scores.max(axis=-1, keepdims=True), sink)
    scores -= top
    np.exp(np.maximum(scores, -60, out=scores), out=scores)  # subnormal numbers are slow
    return np.multiply(scores, 1 / (scores.sum(axis=-1, keepdims=True) + np.exp(sink - top)), out=scores)


def _mix(gradient: Array, y: Array, scores: Array, chosen: Array) -> list[Array]:
    shares, of_scores = softmax(np.take_along_axis(scores, chosen, axis=1)), np.zeros_like(scores)
    np.put_along_axis(of_scores, chosen, _through_softmax(shares, np.vecdot(y, gradient[:, None])), axis=1)
    return [gradient[:, None] * shares[..., None], of_scores]


def _attention(
    op: ops.Attention, threads: int, gradient: Array, q: Array, k: Array, v: Array, sinks: Array | None = None
) -> list[Array]:
    (length, heads), cache = q.shape[:2], op.cache
    back = np.arange(length)[:, None] - np.arange(length)
    unseen = np.where((back < 0) & cache.causal | (abs(back) >= (cache.window or math.inf)), np.float32(-np.inf), 0)
    dq, dk, dv = np.empty_like(q), np.zeros_like(k), np.zeros_like(v)
    q = q * np.float32(op.scale)
    group, step = heads // cache.heads, 128

    def of_cache_head(shared: int) -> None:
        for head, start in itertools.product(range(shared * group, (shared + 1) * group), range(0, length, step)):
            own = slice(start, start + step), head
            seen = slice(start + step if cache.causal else length), shared
            scores = q[own] @ k[seen].T + unseen[own[0], seen[0]]
            shares = softmax(scores, -math.inf if sinks is None else sinks[head])
            dv[seen] += shares.T @ gradient[own]
            of_scores = _through_softmax(shares, gradient[own] @ v[seen].T)
            dq[own] = of_scores @ k[seen]
            dk[seen] += of_scores.T @ q[own]

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(of_cache_head, range(cache.heads)))
    return [dq * np.float32(op.scale), dk, dv]


def _causal_filter(window: ops.Window, gradient: Array, kernel: Array) -> Array:
    padded = np.pad(gradient, [(0, window.before), (0, 0), (0, 0)])
    taps = enumerate(kernel.reshape(window.taps, -1)[::-1])
    return reduce(np.add, (padded[lag * window.dilation :][: len(gradient)] * tap for lag, tap in taps))


def _delta_rule(gradient: Array, q: Array, k: Array, v: Array, decay: Array, rate: Array) -> list[Array]:
    key_heads = k.shape[1]
    dq, dk, dv, d_decay, d_rate = found = [np.zeros_like(each) for each in (q, k, v, decay, rate)]
    for first in range(0, v.shape[1], key_heads):  # these heads each have a key head of their own
        for start in range(0, key_heads, 4):  # every step's state is kept, so only for a few
            keyed = slice(start, min(start + 4, key_heads))
            own = slice(first + keyed.start, first + keyed.stop)
            states, errors = [np.zeros((keyed.stop - start, k.shape[2], v.shape[2]), np.float32)], []
            for key, value, keep, step in zip(k[:, keyed], v[:, own], decay[:, own], rate[:, own], strict=True):
                faded = states[-1] * keep[:, None, None]
                errors.append(value - _row_times(key, faded))
                states.append(faded + key[..., None] * (errors[-1] * step[:, None])[:, None])
            d_state = np.zeros_like(states[0])
            for t in reversed(range(len(q))):
                key, keep, step, error = k[t, keyed], decay[t, own, None], rate[t, own, None], errors[t]
                dq[t, keyed] += _times_column(states.pop(), gradient[t, own])
                d_state += q[t, keyed, :, None] * gradient[t, own, None]
                d_update = _row_times(key, d_state)
                dv[t, own], d_rate[t, own] = d_update * step, np.vecdot(d_update, error)
                dk[t, keyed] += _times_column(d_state, error * step) - _times_column(states[-1], dv[t, own]) * keep
                d_state -= key[..., None] * dv[t, own, None]
                d_decay[t, own] = np.vecdot(d_state, states[-1]).sum(axis=1)
                d_state *= keep[..., None]
    return found


def _row_times(rows: Array, matrices: Array) -> Array:
    return (rows[:, None] @ matrices)[:, 0]


def _times_column(matrices: Array, columns: Array) -> Array:
    return (matrices @ columns[..., None])[..., 0]
