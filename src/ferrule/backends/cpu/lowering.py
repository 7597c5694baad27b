"""From a graph's nodes to steps."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, assert_never

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu import attention, clip_norm, recurrence, rowwise, spans, windows
from ferrule.backends.cpu.elementwise import Elementwise, Source
from ferrule.backends.cpu.matmul import kernels as matmul_kernels
from ferrule.backends.cpu.matmul.choice import choose_method, split_work
from ferrule.backends.cpu.matmul.method import Method
from ferrule.backends.cpu.matmul.rounding import MOST_BYTES_A_VALUE, round_rows
from ferrule.backends.cpu.steps import Buffer, Feed, Frame, Step
from ferrule.formats.decode import dequantize
from ferrule.graph import ops
from ferrule.graph.batch import Batch
from ferrule.graph.fusion import sources_of_maps
from ferrule.graph.nodes import Graph, Inputs, Tensor
from ferrule.graph.ops import Axis, Weight
from ferrule.jit import WIDEST_VECTOR, Kernel, Launch, Target, ceil_div


class _End(NamedTuple):
    """Where a node's result goes, perhaps through a map that has other operands too."""

    y: Buffer
    then: Elementwise | None = None
    operands: Sequence[Buffer] = ()

    def addresses(self, frame: Frame) -> list[int]:
        return [frame[each] for each in self.operands]


class Lowering:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.steps: list[Step] = []
        self.feeds: dict[Buffer, Feed] = {}
        self.vectors: dict[Buffer, NDArray[np.float32]] = {}  # parameters, which stay where they are
        self.tiles = Buffer(Axis.ROWS, 8 * len(attention.Tile._fields))
        self.spans = Buffer(Axis.ROWS, 8 * len(spans.Span._fields))
        self.page_bytes = self.slot_bytes = 0
        self.largest_group = 1
        self._target = target
        self._buffers: dict[Tensor, Buffer] = {}
        self._shared: dict[Hashable, Buffer] = {}  # what several nodes can use: rounded rows, rotations
        self._passing_caches: dict[int, tuple[int, Buffer]] = {}  # by size: its place in a page, and its last result
        self._fused = sources_of_maps(graph)
        absorbed = set(self._fused.values())
        for node in graph.nodes:
            if node not in absorbed:
                self._buffers[node] = self._lower(node, _End(Buffer(node.axis, 4 * node.size)))
        self.result = self._buffers[graph.result]

    def _lower(self, node: Tensor, end: _End) -> Buffer:
        y = end.y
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
                self._rowwise(rowwise.select_rows, y, [*given, chosen], node.size)
            case ops.Map(expression):
                source = self._fused.get(node)
                function = Elementwise(expression, tuple(_source(each, source) for each in node.inputs))
                if source:
                    self._lower(source, _End(y, function, given))
                else:
                    self._rowwise(rowwise.map_rows, y, given, width, function=function)
            case ops.MatMul():
                self._product(node, end, given[0])
            case ops.Norm(epsilon, centred):
                self._rowwise(rowwise.norm, y, given, width, epsilon=epsilon, centred=centred)
            case ops.Rope(frequencies, interleaved):
                turns = self._fed(frequencies, Buffer(Axis.ROWS, 8 * len(frequencies)), _rotations(frequencies))
                constants = {"heads": node.shape[0], "pairs": len(frequencies), "interleaved": interleaved}
                self._rowwise(rowwise.rope, y, [*given, turns], node.size, **constants)
            case ops.Attention():
                self._attention(op, node.shape[0], y, *given)
            case ops.Convolve() | ops.Filter():
                self._convolution(node, op.window, end, *given)
            case ops.ClipNorm():
                self._clip_norm(node, op, end, given[0])
            case ops.Lstm(weight):
                method = choose_method(weight.type, self._target, 1, 4 * width, round_activations=False)
                gates = recurrence.GatesTogether(weight, weight.name, weight.shape, weight.type)
                arguments = gates, given[0], self._in_slot(recurrence.LSTM_STATE_VECTORS * width), y
                steps, wave = node.shape[0], ceil_div(width, self._target.lanes)
                self._each_row(
                    recurrence.lstm, arguments, [y], steps * wave, wave=wave, method=method, steps=steps, width=width
                )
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
        width: int,
        **constants: Hashable,
    ) -> None:
        """One of the batch's rows may hold several of the kernel's, which are `width` long."""
        address, inner = kernel.address(self._target, width=width, **constants), y.row_bytes // (4 * width)

        def launch(frame: Frame) -> Launch:
            rows = frame.sizes.length(y.axis) * inner
            arguments = [rows, frame[y], *(frame[each] for each in reads)]
            return Launch(address, arguments, ceil_div(rows, rowwise.rows_an_item(width)))

        self.steps.append(Step(reads, [y], launch))

    def _product(self, node: Tensor, end: _End, x: Buffer, channels: int = 0) -> None:
        """With `channels`, `x` is a table of windows."""
        assert isinstance(node.op, ops.Product)
        weight, signal, y = node.op.weight, self._buffers[node.inputs[0]], end.y
        width, depth = weight.shape
        kind, inner = weight.type, node.size // width
        rounds = kind.quantized and node.op.round_activations and channels % WIDEST_VECTOR == 0

        def plan(frame: Frame) -> tuple[int, Method]:
            rows = frame.sizes.length(y.axis) * inner
            return rows, choose_method(kind, self._target, max(rows, 1), width, rounds, windowed=channels > 0)

        def round_input(frame: Frame) -> Launch:
            rows, method = plan(frame)
            kernel = round_rows.address(self._target, layout=method.rounded, channels=channels)
            return Launch(kernel, [frame[x], frame[read[0]], rows, depth], ceil_div(rows, method.tall))

        def multiply(frame: Frame) -> Launch:
            rows, method = plan(frame)
            band_rows, item_columns, items = split_work(method, rows, width, depth, frame.threads)
            sizes = [rows, width, depth, band_rows, item_columns, channels or depth]
            kernel = matmul_kernels.matmul.address(self._target, method=method, then=end.then)
            return Launch(kernel, [frame[weight], frame[read[0]], frame[y], *sizes, *end.addresses(frame)], items)

        read = [x, signal]
        if rounds:
            if (key := (x, kind, depth)) not in self._shared:
                self._shared[key] = Buffer(x.axis, inner * depth * MOST_BYTES_A_VALUE)
                self.steps.append(Step(read, [self._shared[key]], round_input))
            read = [self._shared[key]]
        self.steps.append(Step([weight, *read, *end.operands], [y], multiply))

    def _each_row(
        self,
        kernel: Kernel,
        arguments: Sequence[Buffer | Weight | int],
        writes: list[Buffer],
        items_a_row: int = 1,
        after: Sequence[Buffer] = (),
        wave: int = 0,
        **constants: Hashable,
    ) -> None:
        """A kernel over signals. It gets the table of spans first, and also waits for the buffers `after`."""
        address, arguments = kernel.address(self._target, **constants), [self.spans, *arguments]

        def launch(frame: Frame) -> Launch:
            words = [each if isinstance(each, int) else frame[each] for each in arguments]
            return Launch(address, words, frame.sizes.rows * items_a_row, wave)

        reads = [each for each in (*arguments, *after) if not isinstance(each, int) and each not in writes]
        self.steps.append(Step(reads, writes, launch))

    def _in_slot(self, floats: int) -> int:
        """Set aside slot state, and tell where it starts, in bytes."""
        self.slot_bytes += 4 * floats
        return self.slot_bytes - 4 * floats

    def _convolution(self, node: Tensor, window: ops.Window, end: _End, x: Buffer, *kernel: Buffer) -> None:
        (steps, width), channels = node.shape, node.inputs[0].shape[1]
        shape = windows.Shape.of(node.inputs[0], window)
        table, place = Buffer(Axis.ROWS, 8 * steps * window.taps), self._in_slot(window.history * channels)
        self._each_row(windows.locate, [x, place, table], [table], shape=shape)
        if kernel:
            arguments = [table, *kernel, end.y, *end.operands]
            sizes = {"steps": steps, "taps": window.taps, "channels": channels, "width": width}
            self._each_row(windows.filter_channels, arguments, [end.y], after=[x], then=end.then, **sizes)
        else:
            self._product(node, end, table, channels)
        if window.history:  # once the old history has been read
            self._each_row(windows.remember, [x, place], [], after=[end.y], shape=shape)

    def _clip_norm(self, node: Tensor, op: ops.ClipNorm, end: _End, x: Buffer) -> None:
        signal = spans.SignalShape.of(node)
        sums, moments = Buffer(Axis.ROWS, 16 * op.groups), Buffer(Axis.ROWS, 8 * signal.channels)
        self._each_row(clip_norm.sum_row, [x, sums], [sums], signal=signal, groups=op.groups)
        self._each_row(clip_norm.sum_run, [sums, moments], [moments], signal=signal, op=op)
        self._each_row(clip_norm.apply, [x, moments, end.y, *end.operands], [end.y], signal=signal, then=end.then)

    def _attention(self, op: ops.Attention, heads: int, y: Buffer, q: Buffer, k: Buffer, v: Buffer) -> None:
        cache, target, layer = op.cache, self._target, self.page_bytes
        earlier = []
        if not op.causal:  # nothing outlasts the step, so such layers take turns with one cache
            layer, last = self._passing_caches.get(cache.page_bytes, (layer, None))
            self._passing_caches[cache.page_bytes], earlier = (layer, y), [last] if last else []
        shape = attention.Geometry(
            cache.heads, heads // cache.heads, cache.key_width, cache.value_width, cache.type, op.window, op.causal
        )
        self.page_bytes = max(self.page_bytes, layer + cache.page_bytes)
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
            Step([self.tiles, k, v, *earlier], [stored], store),
            Step([self.tiles, q, stored], [partials, y], attend),
            Step([self.tiles, partials], [y], merge),
        ]


def _source(node: Tensor, computed: Tensor | None) -> Source:
    return "computed" if node is computed else "rows" if node.axis else "vector"


def _rotations(frequencies: tuple[float, ...]) -> Feed:
    """Angles are taken in float64, where a position in the millions is still exact."""
    speeds = 1j * np.array(frequencies)

    def feed(batch: Batch, _: Inputs) -> NDArray[np.complex64]:
        return np.exp(batch.positions[:, None] * speeds).astype(np.complex64)

    return feed
