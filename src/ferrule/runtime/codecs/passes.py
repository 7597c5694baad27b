"""One of a codec's graphs, compiled, and given pieces of signal in as few passes as its memory allows."""

from __future__ import annotations

import math
import threading
import zlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.protocol import Backend
from ferrule.graph.batch import Batch, Run
from ferrule.graph.nodes import Graph
from ferrule.graph.ops import PAGE_TOKENS, Store
from ferrule.graph.signals import Needs
from ferrule.layers.chain import SIGNAL
from ferrule.runtime.placement.parts import Demand, place

Signal = NDArray[np.float32]  # flat: the numbers of each step, one step after another
NO_SIGNAL: Signal = np.zeros(0, np.float32)

_TENSOR_FLOATS = 1 << 20  # in a pass: few enough for the processor's cache
_MOST_ROWS, _MOST_ATTENDING_ROWS = 2048, 256
_MARGINS_A_PASS = 16  # margins are worked through twice, so they should be a small part


class Piece(NamedTuple):
    """Rows of one signal. If it ends inside a row, so does the signal."""

    signal: Signal
    position: int = 0  # of its first row
    slot: int = 0  # in a causal graph: holds its state, and names the ring of cache pages that it goes round


def demand_of(graph: Graph, needs: Needs) -> Demand:
    """That of one pass."""
    fitting = _TENSOR_FLOATS // max(node.size for node in graph.nodes if node.axis)
    margins = 0 if needs.causal or needs.margin == math.inf else _MARGINS_A_PASS * int(needs.margin)
    rows = max(min(fitting, _MOST_ATTENDING_ROWS if graph.caches else _MOST_ROWS), margins, needs.opening)
    return Demand(rows, graph.window + rows)


class Passes:
    def __init__(self, graph: Graph, backends: Sequence[Backend]) -> None:
        self._graph, self._lock = graph, threading.Lock()
        self._inputs = {op.name: node for op, node in graph.inputs}
        self.needs, self.row_size, self.result_size = Needs.of(graph), self._inputs[SIGNAL].size, graph.result.size
        demand = demand_of(graph, self.needs)
        self.rows_a_pass, self._program = demand.rows, place(graph, backends, demand).compile()

    def run(self, pieces: Sequence[Piece]) -> list[Signal]:
        """In a causal graph, a piece that the next one goes on from must fill a pass."""
        return [result for group in self._groups(pieces) for result in self._pass(group)]

    def apply(self, rows: Signal) -> Signal:
        """[rows, width] -> [rows, width], for a graph with no state."""
        pieces = [
            Piece(rows[start : start + self.rows_a_pass].ravel()) for start in range(0, len(rows), self.rows_a_pass)
        ]
        return joined(self.run(pieces)).reshape(-1, self.result_size)

    def _rows(self, piece: Piece) -> int:
        return -(-len(piece.signal) // self.row_size) + self.needs.spare

    def _groups(self, pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
        group, rows = list[Piece](), 0
        for piece in pieces:
            # A clip that has to be seen whole may fill several passes' worth. Two of those still share the threads.
            if rows + self._rows(piece) > self.rows_a_pass and len(group) > (
                self.needs.spare and self.needs.margin == math.inf
            ):
                yield group
                group, rows = [], 0
            group.append(piece)
            rows += self._rows(piece)
        if group:
            yield group

    def _pass(self, pieces: list[Piece]) -> list[Signal]:
        batch = Batch(list(self._runs(pieces)))
        inputs = {
            name: np.zeros((sum(map(self._rows, pieces)), *x.shape), np.float32) for name, x in self._inputs.items()
        }
        for piece, start, run in zip(pieces, batch.starts, batch.runs, strict=True):
            for name, rows in inputs.items():
                given = (
                    piece.signal
                    if name == SIGNAL
                    else _noise(name, piece.position * rows[0].size, run.rows * rows[0].size)
                )
                rows[start:].reshape(-1)[: len(given)] = given
        with self._lock:
            output = self._program.run(batch, inputs)
        steps = output.shape[1]
        return [
            output[start:].reshape(-1, output.shape[2])[: math.ceil((run.rows - run.padding) * steps)].ravel()
            for start, run in zip(batch.starts, batch.runs, strict=True)
        ]

    def _runs(self, pieces: list[Piece]) -> Iterator[Run]:
        window, used = self._graph.window, 0
        ring = math.ceil((window + self.rows_a_pass) / PAGE_TOKENS) + 1
        for index, piece in enumerate(pieces):
            rows = self._rows(piece)
            position, slot = (piece.position, piece.slot) if self.needs.causal else (0, index)
            first, stop = max(position + 1 - window, 0) // PAGE_TOKENS, -(-(position + rows) // PAGE_TOKENS)
            pages = range(used, used := used + stop) if Store.PAGES in self._graph.piece_bytes else ()
            recent = [slot * ring + page % ring for page in range(first, stop)] if window else ()
            padding = rows - Fraction(len(piece.signal), self.row_size)
            yield Run(position, rows, pages, 0, recent, first, slot, padding=padding)


def joined(signals: Sequence[Signal]) -> Signal:
    filled = [signal for signal in signals if len(signal)] or [NO_SIGNAL]
    return filled[0] if len(filled) == 1 else np.concatenate(filled)


@cache
def _noise_table() -> Signal:
    return np.random.RandomState(0).standard_normal(999_983).astype(np.float32)  # a stream that NumPy keeps fixed


def _noise(name: str, start: int, count: int) -> Signal:
    """It follows from the position alone, so results repeat and overlapping windows agree."""
    table = _noise_table()
    return table.take(np.arange(count) + (start + zlib.crc32(name.encode())) % len(table), mode="wrap")
