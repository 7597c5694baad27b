"""A segment as an ONNX graph of one fixed shape, with the means to fill its inputs."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ferrule.backends.qnn import caches, elementwise
from ferrule.backends.qnn.onnx_graph import OnnxGraph
from ferrule.backends.qnn.segments import Segment, operands
from ferrule.backends.qnn.step import Step, pairs
from ferrule.backends.qnn.target import Target
from ferrule.backends.qnn.tensor_types import BLOCK, TYPES, Array, Held, narrowed
from ferrule.graph import ops
from ferrule.graph.nodes import Tensor

Feed = Callable[[Step], Array]
_UNSEEN = 30000.0  # a score is held under this, or under its negative. Their difference is still within F16.


class Lowered:
    """It has `rows` rows, and attends to up to `span` earlier tokens."""

    def __init__(self, segment: Segment, target: Target, held: Mapping[Tensor, Held], rows: int, span: int) -> None:
        self.graph = graph = OnnxGraph(target)
        self.feeds: dict[str, Feed] = {}
        self.histories: dict[Tensor, str] = {}  # the outputs that are convolutions' next state
        self._held, self._rows, self._span, self._real = held, rows, span, target.real
        self._inputs: dict[Hashable, str] = {}
        self._values: dict[Tensor, str] = {}
        place = ""
        for node in segment.nodes:
            kind = {"Map": "an elementwise op", "Attention": "attention"}.get(name := type(node.op).__name__, name)
            graph.label = f"{kind} with {held[node].name}" if node in held else kind + place
            place = f" after {held[node].name}" if node in held else place
            self._values[node] = self._lower(node, *map(self._value, operands(node)))
        self.results = {node: graph.output(self._values[node], (rows, *node.shape)) for node in segment.results}
        graph.finish()

    def _value(self, node: Tensor) -> str:
        if node in self._values:
            return self._values[node]
        if isinstance(node.op, ops.Parameter):
            return self.graph.reals(np.resize(self._held[node].values(), node.shape))
        return self._floats(node, (self._rows, *node.shape), lambda step: step.rows(node))

    def _input(self, key: Hashable, shape: tuple[int, ...], feed: Feed, dtype: np.dtype[Any] | None = None) -> str:
        """One for each key, so that layers share their masks and their turns."""
        if key not in self._inputs:
            self._inputs[key] = name = self.graph.input(shape, dtype or self._real)
            self.feeds[name] = feed
        return self._inputs[key]

    def _floats(self, key: Hashable, shape: tuple[int, ...], feed: Feed) -> str:
        what = f"an input of {self.graph.label}"
        return self._input(key, shape, lambda step: narrowed(feed(step), self._real, what))

    def _lower(self, node: Tensor, x: str, *others: str) -> str:
        graph = self.graph
        match op := node.op:
            case ops.Select():  # the host chooses the rows
                return x
            case ops.View():
                return graph.reshape(x, self._rows, *node.shape)
            case ops.Slice(start):
                return graph.part(x, start, node.shape[-1])
            case ops.Map(expression):
                return elementwise.lower(graph, expression, (x, *others))
            case ops.MatMul():
                return self._product(node, x)
            case ops.Norm(epsilon, centred):
                fused = "LayerNormalization" if centred else "RMSNormalization"
                flat = graph.reshape(x, -1, node.shape[-1])  # with three axes, the HTP's RMSNorm is silently wrong
                y = graph.watched(graph.add(fused, flat, *others, epsilon=float(epsilon)))
                return graph.reshape(y, self._rows, *node.shape)
            case ops.Rope():
                return self._rope(op, node.shape[1], x)
            case ops.Attention():
                return self._attention(op, node.shape[0], x, *others)
            case ops.Convolve(window=window):
                return self._product(node, self._windows(node, window, x))
            case ops.Filter(window):
                channels = node.inputs[0].shape[1]
                windows = graph.reshape(self._windows(node, window, x), -1, window.taps, 1, channels)
                terms = graph.watched(graph.add("Mul", windows, graph.reshape(others[0], 1, window.taps, -1, channels)))
                sums = graph.watched(graph.add("ReduceSum", terms, graph.integers(1)))
                return graph.reshape(sums, self._rows, *node.shape)
        raise AssertionError(f"{op} should have been refused")

    def _product(self, node: Tensor, x: str) -> str:
        graph, weight, real = self.graph, self._held[node], self._real
        width, depth = weight.shape
        if weight.type.name in graph.target.block_types:
            codes = graph.weight(f"codes {weight.digest}", weight.codes)
            scales = graph.weight(f"scales {weight.digest}", lambda: narrowed(weight.scales(), real, weight.name))
            form = {"K": depth, "N": width, "bits": TYPES[weight.type.name].bits, "block_size": BLOCK}
            y = graph.add("MatMulNBits", graph.reshape(x, 1, -1, depth), codes, scales, domain="com.microsoft", **form)
        else:
            matrix = graph.weight(weight.digest, lambda: narrowed(weight.values(), real, weight.name))
            y = graph.add("Gemm", graph.reshape(x, -1, depth), matrix, transB=1)
        return graph.watched(graph.reshape(y, self._rows, *node.shape))

    def _rope(self, op: ops.Rope, width: int, x: str) -> str:
        """The angles come from the host, since F16 cannot hold a position."""
        graph, (first, second), swap = self.graph, pairs(op), np.zeros((width, width))
        swap[first, second] = swap[second, first] = 1

        def factors(which: int) -> str:
            shape = self._rows, 1, width
            return self._floats((op, width, which), shape, lambda step: step.turns(op, width)[:, which, None])

        partners = graph.add("MatMul", x, graph.reals(swap))
        return graph.watched(graph.add("Add", graph.add("Mul", x, factors(0)), graph.add("Mul", partners, factors(1))))

    def _attention(self, op: ops.Attention, heads: int, q: str, k: str, v: str, sinks: str | None = None) -> str:
        """The queries that share a cache head become rows of one product, so the cache is not repeated or joined."""
        graph, cache, rows, span = self.graph, op.cache, self._rows, self._span
        tokens = caches.lane_tokens(cache, span)
        keys = self._input((cache, "keys"), (cache.heads, cache.key_width, tokens), lambda s: s.lanes[cache].keys)
        values = self._input(
            (cache, "values"), (cache.heads, tokens, cache.value_width), lambda s: s.lanes[cache].values
        )
        ceilings = self._floats(
            ("mask", cache.window),
            (1, rows, tokens + rows),
            lambda step: np.where(caches.visible(cache, span, step.positions), _UNSEEN, -_UNSEEN)[None],
        )
        q = graph.add("Mul", q, graph.reals(op.scale))
        q = graph.add("Transpose", graph.watched(q) if abs(op.scale) > 1 else q, perm=(1, 0, 2))
        q = graph.reshape(q, cache.heads, -1, cache.key_width)
        scores = (graph.add("MatMul", q, each) for each in (keys, graph.add("Transpose", k, perm=(1, 2, 0))))
        seen = graph.add("Min", graph.reshape(graph.add("Concat", *scores, axis=-1), heads, rows, -1), ceilings)
        if graph.target.half:
            graph.watched(graph.add("ReduceMax", seen, graph.integers(-1)), "a score", elementwise.COARSE)
        if sinks:
            sunk = graph.add("Expand", graph.reshape(sinks, heads, 1, 1), graph.integers(heads, rows, 1))
            seen = graph.add("Concat", seen, sunk, axis=-1)
        shares = graph.reshape(graph.add("Softmax", seen), cache.heads, heads // cache.heads * rows, -1)
        earlier = graph.add("MatMul", graph.part(shares, 0, tokens), values)
        own = graph.add("MatMul", graph.part(shares, tokens, rows), graph.add("Transpose", v, perm=(1, 0, 2)))
        return graph.add("Transpose", graph.reshape(graph.add("Add", earlier, own), heads, rows, -1), perm=(1, 0, 2))

    def _windows(self, node: Tensor, window: ops.Window, x: str) -> str:
        """[step * tap, channel]. The host says where each tap lies, which covers every kind of edge and ending."""
        graph, (steps, channels), kept = self.graph, node.inputs[0].shape, window.history
        parts = [graph.reshape(x, -1, channels), graph.reals(np.zeros((1, channels)))]
        if kept:
            blank = np.zeros((kept, channels), self._real)
            parts.insert(0, self._input((node, "history"), blank.shape, lambda step: step.histories.get(node, blank)))
        count = self._rows * node.shape[0] * window.taps
        places = self._input((node, "taps"), (count + kept,), lambda step: step.taps(window, steps), TYPES["I32"].dtype)
        signal = graph.add("Concat", *parts, axis=0)
        if kept:
            self.histories[node] = graph.output(
                graph.add("Gather", signal, graph.part(places, count, kept)), blank.shape
            )
        return graph.add("Gather", signal, graph.part(places, 0, count))
