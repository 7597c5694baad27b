"""The reference back end. It computes in float32 and never rounds activations."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.protocol import Memory, Program
from ferrule.backends.reference import signals
from ferrule.base.machine import free_memory
from ferrule.formats.decode import dequantize
from ferrule.formats.tensor_types import TensorType
from ferrule.graph import ops
from ferrule.graph.batch import Batch, Run
from ferrule.graph.memory import activation_bytes, weight_bytes
from ferrule.graph.nodes import Graph, Inputs, Tensor
from ferrule.graph.ops import PAGE_TOKENS, Axis, Store
from ferrule.graph.signals import surplus

Array = NDArray[Any]


class ReferenceBackend:
    name = "reference"
    shares_memory = True

    def refusal(self, node: Tensor) -> str | None:
        return None

    def free_memory(self) -> int:
        return free_memory()

    def memory(self, nodes: Sequence[Tensor], rows: int) -> Memory:
        return Memory(weight_bytes(nodes, lambda weight: 4 * math.prod(weight.shape)), activation_bytes(nodes, rows))

    def compile(self, graph: Graph) -> "ReferenceProgram":
        return ReferenceProgram(graph)


class ReferenceProgram(Program):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._last_user = {each: node for node in graph.nodes for each in node.inputs if each not in graph.results}
        stored = {node.weight for node in graph.nodes if node.weight}
        self._weights = {weight: dequantize(weight.raw(), weight.type) for weight in stored}
        # piece -> the cache or the node -> its state. A page of a cache is [token, head, key then value].
        self._state: dict[tuple[Store, int], dict[Hashable, Array]] = defaultdict(dict)

    def copy(self, store: Store, source: int, destination: int) -> None:
        self._state[store, destination] = {owner: state.copy() for owner, state in self._state[store, source].items()}

    def results(self, batch: Batch, inputs: Inputs) -> list[Array]:
        self._graph.check(batch, inputs)
        values: dict[Tensor, Array] = {}
        with np.errstate(all="ignore"):  # whoever uses the result checks that it is finite
            for node in self._graph.nodes:
                values[node] = self._evaluate(node, [values[each] for each in node.inputs], batch, inputs)
                for used in {each for each in node.inputs if self._last_user.get(each) is node}:
                    del values[used]
        return [values[each] for each in self._graph.results]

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
            case ops.Pool(first):
                return np.stack([x[0] if first else x.mean(axis=0) for x in np.split(given[0], batch.starts[1:])])
            case ops.Slice(start):
                return given[0][..., start : start + node.shape[-1]]
            case ops.View():
                return given[0].reshape(-1, *node.shape)
            case ops.Map():
                return op.expression.evaluate(
                    given, {"exp": np.exp, "log": np.log, "sin": np.sin, "maximum": np.maximum}
                )
            case ops.MatMul():
                return given[0] @ self._weights[op.weight].T
            case ops.TopK():
                return np.argsort(-given[0], kind="stable")[:, : node.size].astype(np.int32)
            case ops.ExpertMatMul():
                return _by_expert(given[0], given[1], self._weights[op.weight])
            case ops.Mix():
                y, scores, chosen = given
                return np.einsum("rcw,rc->rw", y, _softmax(np.take_along_axis(scores, chosen, axis=1)))
            case ops.Norm():
                x, gain = given
                x = x - x.mean(axis=-1, keepdims=True) if op.centred else x
                return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + op.epsilon) * gain
            case ops.Rope():
                return op.turned(given[0], batch.turns(op, node.axis or Axis.ROWS))
            case ops.CacheWrite(cache):
                self._write(cache, np.concatenate([_as_stored(x, cache.type) for x in given], axis=-1), batch)
                return np.zeros(0)
            case ops.Attention():
                return self._attention(op, node.axis or Axis.ROWS, batch, given[0], *given[2:])
            case ops.Convolve() | ops.Filter() | ops.ClipNorm() | ops.Lstm() | ops.DeltaRule():
                starts = zip(batch.starts, batch.runs, strict=True)
                return np.concatenate([self._in_order(op, node, run, start, given) for start, run in starts])
        assert_never(op)

    def _in_order(
        self, op: ops.SignalOp | ops.DeltaRule, node: Tensor, run: Run, start: int, given: list[Array]
    ) -> Array:
        """One run of an op with slot state."""
        state = self._state[Store.SLOTS, run.slot].get(node) if run.position else None
        for rows, slot in filter(None, (run.snapshot, (run.rows, run.slot))):
            own = [x[start : start + rows] if each.axis else x for x, each in zip(given, node.inputs, strict=True)]
            y, after = self._advance(op, node, rows - run.padding, state, *own)
            if after is not None:
                self._state[Store.SLOTS, slot][node] = after
        return y.reshape(-1, *node.shape)

    def _advance(
        self, op: ops.SignalOp | ops.DeltaRule, node: Tensor, rows: Fraction, state: Array | None, *given: Array
    ) -> tuple[Array, Array | None]:
        if isinstance(op, ops.DeltaRule):
            return signals.delta_rule(state, *given)
        x, real = (
            given[0].reshape(-1, given[0].shape[-1]),
            math.ceil(rows * given[0].shape[1]) + surplus(node.inputs[0]),
        )
        if isinstance(op, ops.ClipNorm):
            return signals.clip_norm(op, x, real), None
        if isinstance(op, ops.Lstm):
            return signals.lstm(x, self._weights[op.weight], state)
        windows, state = signals.windows(op.window, x, real, state)
        if isinstance(op, ops.Convolve):
            return windows.reshape(len(windows), -1) @ self._weights[op.weight].T, state
        return np.einsum("stc,tpc->spc", windows, given[1].reshape(op.window.taps, -1, x.shape[1])), state

    def _pages(self, cache: ops.KeyValueCache, run: Run) -> tuple[list[Array], Array]:
        """A run's pages, and its rows' places in them."""
        first, numbers = run.pages_in(cache.store)
        blank = np.zeros((PAGE_TOKENS, cache.heads, cache.key_width + cache.value_width), np.float32)
        pages = [self._state[cache.store, number].setdefault(cache, blank.copy()) for number in numbers]
        return pages, np.arange(run.position, run.position + run.rows) - first * PAGE_TOKENS

    def _write(self, cache: ops.KeyValueCache, entries: Array, batch: Batch) -> None:
        for start, run in zip(batch.starts, batch.runs, strict=True):
            pages, places = self._pages(cache, run)
            for place, entry in zip(places, entries[start:], strict=False):
                pages[place // PAGE_TOKENS][place % PAGE_TOKENS] = entry

    def _attention(self, op: ops.Attention, axis: Axis, batch: Batch, q: Array, sinks: Array | None = None) -> Array:
        cache, heads, results = op.cache, q.shape[1], []
        for run, queries in zip(batch.runs, np.split(q, np.cumsum([r.length(axis) for r in batch.runs])), strict=False):
            pages, places = self._pages(cache, run)
            history = np.concatenate(pages)[: places[-1] + 1]
            history = history.repeat(heads // cache.heads, axis=1).swapaxes(0, 1)  # [head, position, width]
            keys, values = np.split(history, [cache.key_width], axis=-1)
            scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * np.float32(op.scale)
            back = places[run.rows - len(queries) :, None] - np.arange(keys.shape[1])
            scores[:, (back < 0) & cache.causal | (abs(back) >= (cache.window or math.inf))] = -np.inf
            sunk = np.broadcast_to(np.float32(-np.inf) if sinks is None else sinks, (1, len(queries), heads)).T
            results.append((_softmax(np.concatenate([scores, sunk], axis=-1))[..., :-1] @ values).swapaxes(0, 1))
        return np.concatenate(results)


def _as_stored(x: Array, kind: TensorType) -> Array:
    if not kind.quantized:
        return x.astype(kind.dtype)
    blocks = np.split(x, range(kind.block_size, x.shape[-1], kind.block_size), axis=-1)
    peaks = [np.maximum(np.abs(block).max(axis=-1, keepdims=True), 1e-30) for block in blocks]
    return np.dstack([np.rint(block * (127 / peak)) * (peak / 127) for block, peak in zip(blocks, peaks, strict=True)])


def _softmax(scores: Array) -> Array:
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


def _by_expert(x: Array, chosen: Array, weight: Array) -> Array:
    x = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*chosen.shape, weight.shape[2]))
    y = np.empty((*chosen.shape, weight.shape[1]), np.float32)
    for expert in np.unique(chosen):
        y[chosen == expert] = x[chosen == expert] @ weight[expert].T
    return y
