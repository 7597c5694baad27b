"""Running a lowered graph: one native call a pass."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu.attention import PAGE_SLACK, SPAN, TILE_QUERIES
from ferrule.backends.cpu.lowering import Lowering
from ferrule.backends.cpu.matmul.panels import Panels
from ferrule.backends.cpu.steps import Buffer, Frame, Sizes, Step, in_stages
from ferrule.base.memory import allocate
from ferrule.graph import ops
from ferrule.graph.batch import Batch
from ferrule.graph.fusion import merge_maps
from ferrule.graph.memory import Lifetime, plan_memory
from ferrule.graph.nodes import Graph, Inputs
from ferrule.graph.ops import Axis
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


class CpuProgram:
    def __init__(self, graph: Graph, target: Target, threads: int) -> None:
        self._graph = graph = merge_maps(graph)
        self._threads = threads
        self._lowered = Lowering(graph, target)
        self._stages = in_stages(self._lowered.steps)
        matrices = [
            [each for step in stage for each in step.reads if not isinstance(each, Buffer)] for stage in self._stages
        ]
        tables = [[node.op.weight] for node in graph.nodes if isinstance(node.op, ops.Gather)]
        self._panels = Panels(matrices + tables, target, shared_pool(threads))
        kept = self._panels.tables | self._lowered.vectors
        self._fixed = {place: array.ctypes.data for place, array in kept.items()}
        self._given = [self._lowered.tiles, self._lowered.spans, *self._lowered.feeds]
        lives = self._lifetimes(self._stages)
        # Offsets are in bytes a row, so one plan serves every size of batch.
        self._plans = {
            axis: plan_memory({buffer: life for buffer, life in lives.items() if buffer.axis is axis})
            for axis in (*Axis, None)
        }
        self._arena = allocate(0)
        self._prepared: dict[Sizes, _Prepared] = {}
        self._pages, self._slots = _Pieces(self._lowered.page_bytes + PAGE_SLACK), _Pieces(self._lowered.slot_bytes)
        self._fewest_heads = min((cache.heads for cache in graph.caches), default=1)
        self._has_signals = any(isinstance(node.op, ops.SignalOp) for node in graph.nodes)
        attentions = [node.op for node in graph.nodes if isinstance(node.op, ops.Attention)]
        self._can_split = bool(attentions) and all(op.causal and not op.window for op in attentions)

    def _lifetimes(self, stages: list[list[Step]]) -> dict[Buffer, Lifetime]:
        first, last = dict.fromkeys(self._given, -1), dict.fromkeys(self._given, -1)
        for index, stage in enumerate(stages):
            for buffer in (each for step in stage for each in (*step.reads, *step.writes)):
                if isinstance(buffer, Buffer) and buffer not in self._fixed:
                    first.setdefault(buffer, index)
                    last[buffer] = index
        last[self._lowered.result] = len(stages)
        return {
            buffer: Lifetime(first[buffer], last[buffer], ceil_div(buffer.row_bytes, CACHE_LINE) * CACHE_LINE)
            for buffer in first
        }

    def run(self, batch: Batch, inputs: Inputs) -> NDArray[np.float32]:
        self._graph.check(batch, inputs)
        pages = np.array([self._pages[page].address for run in batch.runs for page in run.pages], np.int64)
        tiles = self._tiles(batch, pages.ctypes.data)
        sizes = self._sizes(batch, len(tiles))
        schedule, views = self._prepare(sizes)
        contents = [tiles, self._spans(batch), *(feed(batch, inputs) for feed in self._lowered.feeds.values())]
        for buffer, content in zip(self._given, contents, strict=True):
            views[buffer][: content.nbytes] = content.ravel().view(np.uint8)
        shared_pool(self._threads).run(schedule)  # looked up each time, since a forked process needs its own
        return views[self._lowered.result].view(np.float32).reshape(-1, *self._graph.result.shape).copy()

    def copy_page(self, source: int, destination: int) -> None:
        self._pages[destination].memory[:] = self._pages[source].memory

    def _spans(self, batch: Batch) -> NDArray[np.int64]:
        """The table of `spans.Span`."""
        if not self._has_signals:
            return np.zeros(0, np.int64)
        spans = [
            (start, run.rows, run.position, self._slots[run.slot].address, *(run.rows - run.padding).as_integer_ratio())
            for start, run in zip(batch.starts, batch.runs, strict=True)
        ]
        return np.array(spans, np.int64).repeat([run.rows for run in batch.runs], axis=0)

    def _tiles(self, batch: Batch, pages: int) -> NDArray[np.int64]:
        """The table of `attention.Tile`. `pages` is the address of all the runs' page addresses, end to end."""
        height, tiles = max(TILE_QUERIES // self._lowered.largest_group, 1), []
        for start, run in zip(batch.starts, batch.runs, strict=True):
            end = run.position + run.rows
            tiles += [
                (start + i, min(run.rows - i, height), run.position + i, pages - 8 * run.first_page, end)
                for i in range(0, run.rows, height)
            ]
            pages += 8 * len(run.pages)
        return np.array(tiles, np.int64)

    def _sizes(self, batch: Batch, tiles: int) -> Sizes:
        rows, spans = batch.length(Axis.ROWS), max(run.position for run in batch.runs) // SPAN + 1
        split = rows == len(batch.runs) and spans > 1 and rows * self._fewest_heads < _ITEMS_A_THREAD * self._threads
        return Sizes(rows, batch.length(Axis.OUTPUTS), tiles, spans if split and self._can_split else 0)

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
        if needed > len(self._arena):
            self._prepared.clear()
            self._arena = allocate(needed + needed // 4, huge_pages=True)
        base = self._arena.ctypes.data
        frame = Frame(sizes, self._threads, self._fixed | {buffer: base + offset for buffer, offset in offsets.items()})
        views = {
            buffer: self._arena[offsets[buffer] :][: sizes.length(buffer.axis) * buffer.row_bytes]
            for buffer in (*self._given, self._lowered.result)
        }
        return _Prepared(Schedule([[step.launch(frame) for step in stage] for stage in self._stages]), views)
