"""From a graph's nodes to steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu import attention, rowwise
from ferrule.backends.cpu.elementwise import Elementwise, Source
from ferrule.backends.cpu.matmul import kernels as matmul_kernels
from ferrule.backends.cpu.matmul.choice import choose_method, split_work
from ferrule.backends.cpu.matmul.method import Method
from ferrule.backends.cpu.matmul.rounding import MOST_BYTES_A_VALUE, round_rows
from ferrule.backends.cpu.steps import Buffer, Feed, Frame, Step
from ferrule.formats.decode import dequantize
from ferrule.graph import ops
from ferrule.graph.batch import Batch
from ferrule.graph.nodes import Graph, Inputs, Tensor
from ferrule.graph.ops import Axis
from ferrule.jit import Kernel, Launch, Target, ceil_div


class Lowering:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.steps: list[Step] = []
        self.feeds: dict[Buffer, Feed] = {}
        self.vectors: dict[Buffer, NDArray[np.float32]] = {}  # parameters, which stay where they are
        self.tiles = Buffer(Axis.ROWS, 8 * len(attention.Tile._fields))
        self.page_bytes = 0
        self.largest_group = 1
        self._target = target
        self._buffers: dict[Tensor, Buffer] = {}
        self._shared: dict[Hashable, Buffer] = {}  # what several nodes can use: rounded rows, rotations
        self._fused = _fusions(graph)
        absorbed = set(self._fused.values())
        for node in graph.nodes:
            if node not in absorbed:
                self._buffers[node] = self._lower(node)
        self.result = self._buffers[graph.result]

    def _lower(self, node: Tensor) -> Buffer:
        y = Buffer(node.axis, 4 * node.size)
        given = [self._buffers[each] for each in node.inputs if each is not self._fused.get(node)]
        width = node.shape[-1] if node.shape else 1
        match op := node.op:
            case ops.Input(name):
                self.feeds[y] = lambda _, inputs: inputs[name]
            case ops.Parameter(weight):
                self.vectors[y] = np.resize(dequantize(weight.raw(), weight.type), width)
            case ops.View():
                return given[0]
            case ops.Gather(table):
                kernel = matmul_kernels.gather.address(self._target, kind=table.type)

                def launch(frame: Frame) -> Launch:
                    return Launch(kernel, [frame[table], frame[given[0]], frame[y], width], frame.sizes.rows)

                self.steps.append(Step(given, [y], launch))
            case ops.Select():
                chosen = self._fed("output rows", Buffer(Axis.OUTPUTS, 8), lambda batch, _: batch.output_rows)
                self._rowwise(rowwise.select_rows, y, [*given, chosen], width=node.size)
            case ops.Map(expression):
                product = self._fused.get(node)
                function = Elementwise(expression, tuple(_source(each, product) for each in node.inputs))
                if product:
                    self._matmul(product, y, function, given)
                else:
                    self._rowwise(rowwise.map_rows, y, given, node.size // width, width=width, function=function)
            case ops.MatMul():
                self._matmul(node, y, None, [])
            case ops.Norm(epsilon):
                self._rowwise(rowwise.rms_norm, y, given, node.size // width, width=width, epsilon=epsilon)
            case ops.Rope(frequencies, interleaved):
                turns = self._fed(frequencies, Buffer(Axis.ROWS, 8 * len(frequencies)), _rotations(frequencies))
                constants = {"width": width, "pairs": len(frequencies), "interleaved": interleaved}
                self._rowwise(rowwise.rope, y, [*given, turns], 1, node.shape[:1], **constants)
            case ops.Attention():
                self._attention(op, node.shape[0], y, *given)
            case _:
                assert_never(op)
        return y

    def _fed(self, key: Hashable, buffer: Buffer, feed: Feed) -> Buffer:
        if key not in self._shared:
            self._shared[key], self.feeds[buffer] = buffer, feed
        return self._shared[key]

    def _rowwise(
        self,
        kernel: Kernel,
        y: Buffer,
        reads: list[Buffer],
        inner: int = 1,
        more: Sequence[int] = (),
        **constants: Hashable,
    ) -> None:
        """`inner` is how many of the kernel's rows make up one of the batch's."""
        address = kernel.address(self._target, **constants)

        def launch(frame: Frame) -> Launch:
            rows = frame.sizes.length(y.axis) * inner
            arguments = [rows, frame[y], *(frame[each] for each in reads), *more]
            return Launch(address, arguments, ceil_div(rows, rowwise.ROWS_AN_ITEM))

        self.steps.append(Step(reads, [y], launch))

    def _matmul(self, node: Tensor, y: Buffer, then: Elementwise | None, operands: list[Buffer]) -> None:
        assert isinstance(node.op, ops.MatMul)
        weight, rounds, x = node.op.weight, node.op.round_activations, self._buffers[node.inputs[0]]
        width, depth = weight.shape
        kind, inner = weight.type, node.size // width

        def plan(frame: Frame) -> tuple[int, Method]:
            rows = frame.sizes.length(y.axis) * inner
            return rows, choose_method(kind, self._target, max(rows, 1), rounds)

        if kind.quantized and rounds:
            x = self._rounded(x, (x, kind, depth), depth, plan)

        def launch(frame: Frame) -> Launch:
            rows, method = plan(frame)
            band_rows, item_columns, items = split_work(method, rows, width, depth, frame.threads)
            arguments = [frame[weight], frame[x], frame[y], rows, width, depth, band_rows, item_columns]
            kernel = matmul_kernels.matmul.address(self._target, method=method, then=then)
            return Launch(kernel, arguments + [frame[each] for each in operands], items)

        self.steps.append(Step([weight, x, *operands], [y], launch))

    def _rounded(self, x: Buffer, key: Hashable, depth: int, plan: Callable[[Frame], tuple[int, Method]]) -> Buffer:
        if key not in self._shared:
            self._shared[key] = out = Buffer(x.axis, x.row_bytes // 4 * MOST_BYTES_A_VALUE)

            def launch(frame: Frame) -> Launch:
                rows, method = plan(frame)
                kernel = round_rows.address(self._target, layout=method.rounded)
                return Launch(kernel, [frame[x], frame[out], rows, depth], ceil_div(rows, method.tall))

            self.steps.append(Step([x], [out], launch))
        return self._shared[key]

    def _attention(self, op: ops.Attention, heads: int, y: Buffer, q: Buffer, k: Buffer, v: Buffer) -> None:
        cache, target, layer = op.cache, self._target, self.page_bytes
        shape = attention.Geometry(cache.heads, heads // cache.heads, cache.key_width, cache.value_width)
        self.page_bytes += cache.page_bytes
        self.largest_group = max(self.largest_group, shape.group)
        tallest = 6 if target.registers >= 32 else 3
        for_one_row = ceil_div(shape.group, ceil_div(shape.group, tallest))
        stored = Buffer(Axis.ROWS, 0)  # stands for the cache, to order the steps
        partials = Buffer(None, 4 * cache.heads * attention.partial_queries(shape, for_one_row) * shape.partial_floats)

        def over_tiles(kernel: Kernel, frame: Frame, arguments: list[int], each: int, **constants: Hashable) -> Launch:
            items = cache.heads * frame.sizes.tiles * each
            address = kernel.address(target, shape=shape, **constants) if items else 0
            return Launch(address, [frame[self.tiles], frame.sizes.tiles, *arguments], items)

        def store(frame: Frame) -> Launch:
            return over_tiles(attention.store, frame, [layer, frame[k], frame[v]], 1)

        def attend(frame: Frame) -> Launch:
            if spans := frame.sizes.spans:
                arguments = [layer, frame[q], frame[partials], spans]
                return over_tiles(attention.attend_span, frame, arguments, spans, scale=op.scale, tall=for_one_row)
            tall = for_one_row if frame.sizes.tiles == frame.sizes.rows else tallest
            return over_tiles(attention.attend, frame, [layer, frame[q], frame[y]], 1, scale=op.scale, tall=tall)

        def merge(frame: Frame) -> Launch:
            arguments = [frame[partials], frame[y], frame.sizes.spans]
            return over_tiles(attention.merge_spans, frame, arguments, min(frame.sizes.spans, 1), tall=for_one_row)

        self.steps += [
            Step([self.tiles, k, v], [stored], store),
            Step([self.tiles, q, stored], [partials, y], attend),
            Step([self.tiles, partials], [y], merge),
        ]


def _fusions(graph: Graph) -> dict[Tensor, Tensor]:
    """For each map that can be done as a matmul stores its result, that matmul: the last one that only the map uses."""
    users = Counter(each for node in graph.nodes for each in node.inputs)
    return {
        node: each
        for node in graph.nodes
        if isinstance(node.op, ops.Map)
        for each in node.inputs
        if isinstance(each.op, ops.MatMul) and users[each] == 1
    }


def _source(node: Tensor, product: Tensor | None) -> Source:
    return "computed" if node is product else "rows" if node.axis else "vector"


def _rotations(frequencies: tuple[float, ...]) -> Feed:
    """Angles are taken in float64, where a position in the millions is still exact."""
    speeds = 1j * np.array(frequencies)

    def feed(batch: Batch, _: Inputs) -> NDArray[np.complex64]:
        return np.exp(batch.positions[:, None] * speeds).astype(np.complex64)

    return feed
