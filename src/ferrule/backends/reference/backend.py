"""The reference back end. It computes in float32 and never rounds activations."""

import math
from collections import defaultdict
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.reference import signals
from ferrule.base.machine import free_memory
from ferrule.formats.decode import dequantize
from ferrule.graph import ops
from ferrule.graph.batch import Batch, Run
from ferrule.graph.nodes import Graph, Inputs, Tensor
from ferrule.graph.ops import PAGE_TOKENS
from ferrule.graph.signals import surplus

Array = NDArray[Any]


class ReferenceBackend:
    name = "reference"

    def refusal(self, node: Tensor) -> str | None:
        return None

    def free_memory(self) -> int:
        return free_memory()

    def compile(self, graph: Graph) -> "ReferenceProgram":
        return ReferenceProgram(graph)


class ReferenceProgram:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._last_user = {each: node for node in graph.nodes for each in node.inputs}
        stored = (
            node.op for node in graph.nodes if isinstance(node.op, ops.Parameter | ops.Product | ops.Gather | ops.Lstm)
        )
        self._weights = {weight: dequantize(weight.raw(), weight.type) for weight in {op.weight for op in stored}}
        self._slots: dict[tuple[int, Tensor], Array | None] = {}
        # page -> cache -> [token, head, key then value]
        self._pages: dict[int, dict[ops.KeyValueCache, Array]] = defaultdict(
            lambda: {
                cache: np.zeros((PAGE_TOKENS, cache.heads, cache.key_width + cache.value_width), cache.type.dtype)
                for cache in graph.caches
            }
        )

    def copy_page(self, source: int, destination: int) -> None:
        self._pages[destination] = {cache: page.copy() for cache, page in self._pages[source].items()}

    def run(self, batch: Batch, inputs: Inputs) -> NDArray[np.float32]:
        self._graph.check(batch, inputs)
        values: dict[Tensor, Array] = {}
        with np.errstate(all="ignore"):  # whoever uses the result checks that it is finite
            for node in self._graph.nodes:
                values[node] = self._evaluate(node, [values[each] for each in node.inputs], batch, inputs)
                for used in {each for each in node.inputs if self._last_user[each] is node}:
                    del values[used]
        return values[self._graph.result]

    def _evaluate(self, node: Tensor, given: list[Array], batch: Batch, inputs: Inputs) -> Array:
        match op := node.op:
            case ops.Input():
                return inputs[op.name]
            case ops.Parameter():
                return np.resize(self._weights[op.weight], node.shape)
            case ops.Gather():
                return self._weights[op.weight][given[0]]
            case ops.Select():
                return given[0][batch.output_rows]
            case ops.View():
                return given[0].reshape(-1, *node.shape)
            case ops.Map():
                return op.expression.evaluate(given, {"exp": np.exp, "sin": np.sin, "maximum": np.maximum})
            case ops.MatMul():
                return given[0] @ self._weights[op.weight].T
            case ops.Norm():
                x, gain = given
                x = x - x.mean(axis=-1, keepdims=True) if op.centred else x
                return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + op.epsilon) * gain
            case ops.Rope():
                return _rope(op, given[0], batch.positions)
            case ops.Attention():
                return self._attention(op, given[0], np.concatenate(given[1:], axis=-1), batch)
            case ops.Convolve() | ops.Filter() | ops.ClipNorm() | ops.Lstm():
                parts = zip(np.split(given[0], batch.starts[1:]), batch.runs, strict=True)
                return np.concatenate([self._signal(op, node, run, x, *given[1:]) for x, run in parts])
        assert_never(op)

    def _signal(self, op: ops.SignalOp, node: Tensor, run: Run, rows: Array, *kernel: Array) -> Array:
        x = rows.reshape(-1, rows.shape[-1])
        real = math.ceil((run.rows - run.padding) * rows.shape[1]) + surplus(node.inputs[0])
        state = self._slots.get((run.slot, node)) if run.position else None
        match op:
            case ops.ClipNorm():
                y = signals.clip_norm(op, x, real)
            case ops.Lstm():
                y, state = signals.lstm(x, self._weights[op.weight], state)
            case ops.Convolve():
                windows, state = signals.windows(op.window, x, real, state)
                y = windows.reshape(len(windows), -1) @ self._weights[op.weight].T
            case ops.Filter():
                windows, state = signals.windows(op.window, x, real, state)
                y = np.einsum("stc,tpc->spc", windows, kernel[0].reshape(op.window.taps, -1, x.shape[1]))
        self._slots[run.slot, node] = state
        return y.reshape(-1, *node.shape)

    def _attention(self, op: ops.Attention, queries: Array, entries: Array, batch: Batch) -> Array:
        cache, results = op.cache, []
        for start, run in zip(batch.starts, batch.runs, strict=True):
            pages = [self._pages[page][cache] for page in run.pages]
            positions = np.arange(run.position, run.position + run.rows) - run.first_page * PAGE_TOKENS
            for position, entry in zip(positions, entries[start:], strict=False):
                pages[position // PAGE_TOKENS][position % PAGE_TOKENS] = entry
            history = np.concatenate(pages)[: positions[-1] + 1].astype(np.float32)
            history = history.repeat(queries.shape[1] // cache.heads, axis=1).swapaxes(0, 1)  # [head, position, width]
            keys, values = np.split(history, [cache.key_width], axis=-1)
            scores = queries[start : start + run.rows].swapaxes(0, 1) @ keys.swapaxes(1, 2) * np.float32(op.scale)
            back = positions[:, None] - np.arange(keys.shape[1])
            scores[:, (back < 0) & op.causal | (back >= (op.window or math.inf))] = -np.inf
            shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
            results.append((shares / shares.sum(axis=-1, keepdims=True) @ values).swapaxes(0, 1))
        return np.concatenate(results)


def _rope(op: ops.Rope, x: Array, positions: Array) -> Array:
    pairs = np.arange(len(op.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if op.interleaved else (pairs, pairs + len(pairs))
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * positions[:, None, None] * np.array(op.frequencies))
    result = x.copy()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result
