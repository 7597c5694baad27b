"""Running a lowered graph: one native call a pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu.attention import SPAN, TILE_QUERIES, spans_seen
from ferrule.backends.cpu.cache_page import PAGE_SLACK
from ferrule.backends.cpu.lowering.nodes import Lowering
from ferrule.backends.cpu.matmul.panels import Panels
from ferrule.backends.cpu.steps import Buffer, Frame, Sizes, Step
from ferrule.backends.protocol import Program
from ferrule.base.memory import allocate
from ferrule.graph import ops
from ferrule.graph.batch import Batch
from ferrule.graph.fusion import merge_maps
from ferrule.graph.memory import Lifetime, plan_memory
from ferrule.graph.nodes import Graph, Inputs
from ferrule.graph.ops import Axis, Store
from ferrule.graph.stages import in_stages, stages_in_use
from ferrule.graph.tables import spans_by_row
from ferrule.jit import CACHE_LINE, Schedule, Target, ceil_div, shared_pool

_SPARE_ROWS = 32  # rounded activations fill their last tile
_KEPT_SCHEDULES = 64
_ITEMS_A_THREAD = 8  # with fewer cache heads than this to go round, their histories are split too


class _Prepared(NamedTuple):
    schedule: Schedule
    views: dict[Buffer, NDArray[np.uint8]]  # of the buffers that Python writes or reads


class _Piece(NamedTuple):
    memory: NDArray[np.uint8]
    address: int


class _Pieces(dict[int, _Piece]):
    """Pages or slots, each allocated when its number is first used."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __missing__(self, number: int) -> _Piece:
        memory = allocate(self._size, huge_pages=True)
        return self.setdefault(number, _Piece(memory, memory.ctypes.data))


class _Arena:
    """Working memory, for programs that take turns."""

    def __init__(self) -> None:
        self.memory = allocate(0)
        self.prepared: list[dict[Sizes, _Prepared]] = []  # each program's schedules, which point into it

    def grow_to(self, size: int) -> None:
        if size > len(self.memory):
            for schedules in self.prepared:
                schedules.clear()
            self.memory = allocate(size + size // 4, huge_pages=True)


def compile_programs(graphs: Sequence[Graph], target: Target, threads: int) -> list[CpuProgram]:
    """Parts of one model, in the order that they run. Their panels lie together, in memory or in one file."""
    graphs = [merge_maps(graph) for graph in graphs]
    everything = [node for graph in graphs for node in graph.nodes]
    lowered = [Lowering(graph, target, everything) for graph in graphs]
    stages = [in_stages(each.steps) for each in lowered]
    matrices = [
        [each for step in stage for each in step.reads if not isinstance(each, Buffer)]
        for own in stages
        for stage in own
    ]
    panels, arena = Panels(matrices, graphs[0].sources, target, shared_pool(threads)), _Arena()
    return [CpuProgram(*each, panels, arena, threads) for each in zip(graphs, lowered, stages, strict=True)]


class CpuProgram(Program):
    def __init__(
        self, graph: Graph, lowered: Lowering, stages: list[list[Step]], panels: Panels, arena: _Arena, threads: int
    ) -> None:
        self._graph, self._lowered, self._stages = graph, lowered, stages
        self._panels, self._arena, self._threads = panels, arena, threads
        # Steps refer to their lowering in a cycle, so the arrays move here, where they go as soon as the program does.
        self._arrays, self._lowered.arrays = self._panels.tables | self._lowered.arrays, {}
        self._fixed = {place: array.ctypes.data for place, array in self._arrays.items()}
        self._given = [*self._lowered.tiles.values(), self._lowered.spans, *self._lowered.feeds]
        self._results = [
            (buffer, node.dtype, (-1, *node.shape))
            for buffer, node in zip(self._lowered.results, graph.results, strict=True)
        ]
        lives = self._lifetimes(self._stages)
        # Offsets are in bytes a row, so one plan serves every size of batch.
        self._plans = {
            axis: plan_memory({buffer: life for buffer, life in lives.items() if buffer.axis is axis})
            for axis in (*Axis, None)
        }
        self._prepared: dict[Sizes, _Prepared] = {}
        arena.prepared.append(self._prepared)
        self._pieces = {store: _Pieces(self._lowered.piece_bytes[store] + PAGE_SLACK) for store in Store}
        self._fewest_heads = min((cache.heads for cache in graph.caches), default=1)
        self._has_spans = any(isinstance(node.op, ops.SignalOp | ops.DeltaRule) for node in graph.nodes)
        self._most_spans = max((spans_seen(cache) for cache in graph.caches), default=0)

    def _lifetimes(self, stages: list[list[Step]]) -> dict[Buffer, Lifetime]:
        return {
            buffer: Lifetime(*use, ceil_div(buffer.row_bytes, CACHE_LINE) * CACHE_LINE)
            for buffer, use in stages_in_use(stages, self._given, self._lowered.results).items()
            if isinstance(buffer, Buffer) and buffer not in self._fixed
        }

    def results(self, batch: Batch, inputs: Inputs) -> list[NDArray[Any]]:
        self._graph.check(batch, inputs)
        pages, tables = self._page_tables(batch)
        tiles = [self._tiles(batch, tables, axis) for axis in Axis]
        schedule, views = self._prepare(self._sizes(batch, *map(len, tiles)))
        contents = [*tiles, self._spans(batch), *(feed(batch, inputs) for feed in self._lowered.feeds.values())]
        for buffer, content in zip(self._given, contents, strict=True):
            views[buffer][: content.nbytes] = content.ravel().view(np.uint8)
        shared_pool(self._threads).run(schedule)  # looked up each time, since a forked process needs its own
        del pages  # the kernels have been reading it
        return [views[buffer].view(dtype).reshape(shape).copy() for buffer, dtype, shape in self._results]

    def copy(self, store: Store, source: int, destination: int) -> None:
        self._pieces[store][destination].memory[:] = self._pieces[store][source].memory

    def _page_tables(self, batch: Batch) -> tuple[NDArray[np.int64], list[int]]:
        """The addresses of all pages. And for each run and each paged store, where that of page 0 would lie."""
        addresses, starts = list[int](), []
        for run in batch.runs:
            for store in (Store.PAGES, Store.WINDOW_PAGES):
                (first, numbers), pieces = run.pages_in(store), self._pieces[store]
                starts.append(len(addresses) - first)
                addresses += [pieces[number].address for number in numbers] if store in self._graph.piece_bytes else []
        table = np.array(addresses, np.int64)
        base = table.ctypes.data
        return table, [base + 8 * start for start in starts]

    def _spans(self, batch: Batch) -> NDArray[np.int64]:
        """The table of `spans.Span`."""
        if not self._has_spans:
            return np.zeros(0, np.int64)
        return spans_by_row(batch, lambda slot: self._pieces[Store.SLOTS][slot].address)

    def _tiles(self, batch: Batch, tables: list[int], axis: Axis) -> NDArray[np.int64]:
        """The table of `attention.Tile`."""
        height, tiles, start = max(TILE_QUERIES // self._lowered.caches.largest_group, 1), [], 0
        for run, pages, window_pages in zip(batch.runs, tables[::2], tables[1::2], strict=True):
            end, rows = run.position + run.rows, run.length(axis)
            tiles += [
                (start + i, min(rows - i, height), end - rows + i, pages, window_pages, end)
                for i in range(0, rows, height)
            ]
            start += rows
        return np.array(tiles, np.int64)

    def _sizes(self, batch: Batch, tiles: int, output_tiles: int) -> Sizes:
        rows, runs, spans = (
            batch.length(Axis.ROWS),
            len(batch.runs),
            max(run.position for run in batch.runs) // SPAN + 1,
        )
        split = rows == runs and spans > 1 and rows * self._fewest_heads < _ITEMS_A_THREAD * self._threads
        spans = min(spans, self._most_spans) if split else 0
        return Sizes(rows, batch.length(Axis.OUTPUTS), runs, tiles, output_tiles, spans)

    def _prepare(self, sizes: Sizes) -> _Prepared:
        prepared = self._prepared.pop(sizes, None) or self._schedule(sizes)
        self._prepared[sizes] = prepared  # the most recently used is last
        if len(self._prepared) > _KEPT_SCHEDULES:
            del self._prepared[next(iter(self._prepared))]
        return prepared

    def _schedule(self, sizes: Sizes) -> _Prepared:
        offsets: dict[Buffer, int] = {}
        needed = 0
        for axis, (plan, row_bytes) in self._plans.items():
            rows = sizes.length(axis) + _SPARE_ROWS * (axis is not None)
            offsets |= {buffer: needed + offset * rows for buffer, offset in plan.items()}
            needed += row_bytes * rows
        self._arena.grow_to(needed)
        base = self._arena.memory.ctypes.data
        frame = Frame(sizes, self._threads, self._fixed | {buffer: base + offset for buffer, offset in offsets.items()})
        views = {
            buffer: self._arena.memory[offsets[buffer] :][: sizes.length(buffer.axis) * buffer.row_bytes]
            for buffer in (*self._given, *self._lowered.results)
        }
        return _Prepared(Schedule([[step.launch(frame) for step in stage] for stage in self._stages]), views)
