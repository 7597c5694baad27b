"""The reference back end. It computes in float32 and never rounds activations."""

from collections import defaultdict
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from ferrule.base.machine import free_memory
from ferrule.formats.decode import dequantize
from ferrule.graph import ops
from ferrule.graph.batch import Batch
from ferrule.graph.nodes import Graph, Inputs, Tensor
from ferrule.graph.ops import PAGE_TOKENS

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
        stored = (node.op for node in graph.nodes if isinstance(node.op, ops.Parameter | ops.MatMul | ops.Gather))
        self._weights = {weight: dequantize(weight.raw(), weight.type) for weight in {op.weight for op in stored}}
        # page -> cache -> [token, head, key then value]
        self._pages: dict[int, dict[ops.KeyValueCache, Array]] = defaultdict(
            lambda: {
                cache: np.zeros((PAGE_TOKENS, cache.heads, cache.key_width + cache.value_width), np.float16)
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
                return self._weights[op.weight]
            case ops.Gather():
                return self._weights[op.weight][given[0]]
            case ops.Select():
                return given[0][batch.output_rows]
            case ops.View():
                return given[0].reshape(-1, *node.shape)
            case ops.Map():
                return op.expression.evaluate(given, {"exp": np.exp})
            case ops.MatMul():
                return given[0] @ self._weights[op.weight].T
            case ops.Norm():
                x, gain = given
                return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + op.epsilon) * gain
            case ops.Rope():
                return _rope(op, given[0], batch.positions)
            case ops.Attention():
                return self._attention(op, given[0], np.concatenate(given[1:], axis=-1), batch)
        assert_never(op)

    def _attention(self, op: ops.Attention, queries: Array, entries: Array, batch: Batch) -> Array:
        cache, results = op.cache, []
        for start, run in zip(batch.starts, batch.runs, strict=True):
            pages = [self._pages[page][cache] for page in run.pages]
            positions = np.arange(run.position, run.position + run.rows)
            for position, entry in zip(positions, entries[start:], strict=False):
                pages[position // PAGE_TOKENS][position % PAGE_TOKENS] = entry
            history = np.concatenate(pages)[: positions[-1] + 1].astype(np.float32)
            history = history.repeat(queries.shape[1] // cache.heads, axis=1).swapaxes(0, 1)  # [head, position, width]
            keys, values = np.split(history, [cache.key_width], axis=-1)
            scores = queries[start : start + run.rows].swapaxes(0, 1) @ keys.swapaxes(1, 2) * np.float32(op.scale)
            scores[:, np.arange(keys.shape[1]) > positions[:, None]] = -np.inf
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
