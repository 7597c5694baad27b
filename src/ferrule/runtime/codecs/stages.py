"""The ways that a link of a codec's chain works through a signal that arrives in pieces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from ferrule.layers.chain import OnHost
from ferrule.runtime.codecs.passes import NO_SIGNAL, Passes, Piece, Signal, joined


@dataclass
class Progress:
    """How far one signal has come at one stage."""

    slot: int
    waiting: Signal = field(default_factory=lambda: NO_SIGNAL)
    ended: bool = False  # nothing more will come
    position: int = 0  # of the first waiting row
    done: int = 0  # the rows whose results have been given. Those still waiting are a margin for the next.
    overlap: Signal = field(default_factory=lambda: NO_SIGNAL)  # results that later ones will add to

    def drop(self, rows: int, size: int) -> None:
        self.waiting, self.position = self.waiting[rows * size :].copy(), self.position + rows


class Stage(Protocol):
    def advance(self, signals: Sequence[Progress]) -> list[Signal]:
        """For each signal, all the results that what waits is enough for."""


def run_grouped(passes: Passes, groups: list[list[Piece]]) -> list[list[Signal]]:
    results = iter(passes.run([piece for group in groups for piece in group]))
    return [list(islice(results, len(group))) for group in groups]


def _ready_rows(signal: Progress, size: int) -> int:
    return -(-len(signal.waiting) // size) if signal.ended else len(signal.waiting) // size


@dataclass(frozen=True)
class CausalStage:
    """The graph carries its own state from one piece to the next."""

    passes: Passes

    def advance(self, signals: Sequence[Progress]) -> list[Signal]:
        return [joined(results) for results in run_grouped(self.passes, [self._take(each) for each in signals])]

    def _take(self, signal: Progress) -> list[Piece]:
        size, step, rows = self.passes.row_size, self.passes.rows_a_pass, _ready_rows(signal, self.passes.row_size)
        if signal.position + rows < self.passes.needs.opening and not signal.ended:
            return []
        ready = signal.waiting[: rows * size]
        pieces = [
            Piece(ready[row * size :][: step * size], signal.position + row, signal.slot)
            for row in range(0, rows, step)
        ]
        signal.drop(rows, size)
        return pieces


@dataclass(frozen=True)
class WindowStage:
    """Each piece is a clip of its own, with margins whose results are thrown away. An infinite margin is the whole."""

    passes: Passes

    def advance(self, signals: Sequence[Progress]) -> list[Signal]:
        taken = [self._take(each) for each in signals]
        results = run_grouped(self.passes, [[piece for piece, _ in windows] for windows in taken])
        return [
            joined([result[kept] for result, (_, kept) in zip(own, windows, strict=True)])
            for own, windows in zip(results, taken, strict=True)
        ]

    def _take(self, signal: Progress) -> list[tuple[Piece, slice]]:
        size, out = self.passes.row_size, self.passes.result_size
        end = signal.position + _ready_rows(signal, size)
        whole = self.passes.needs.margin == math.inf
        margin = end if whole else int(self.passes.needs.margin)
        if (rows := end - signal.done - (0 if signal.ended else margin)) <= 0:
            return []
        count, windows = 1 if whole else -(-rows // self.passes.rows_a_pass), []
        for index in range(count):
            start, stop = (signal.done + rows * edge // count for edge in (index, index + 1))
            first = max(start - margin, 0)
            given = signal.waiting[(first - signal.position) * size : (stop + margin - signal.position) * size]
            windows.append((Piece(given, first), slice((start - first) * out, (stop - first) * out)))
        signal.done += rows
        signal.drop(max(signal.done - margin - signal.position, 0), size)
        return windows


@dataclass(frozen=True)
class BlockStage:
    passes: Passes
    rows: int

    def advance(self, signals: Sequence[Progress]) -> list[Signal]:
        size, groups = self.rows * self.passes.row_size, []
        for signal in signals:
            blocks = _ready_rows(signal, size)
            groups.append([Piece(signal.waiting[block * size :][:size]) for block in range(blocks)])
            signal.drop(blocks, size)
        return [joined(results) for results in run_grouped(self.passes, groups)]


@dataclass(frozen=True)
class HostStage:
    link: OnHost

    def advance(self, signals: Sequence[Progress]) -> list[Signal]:
        return [self._apply(each) if each.ended or not self.link.whole else NO_SIGNAL for each in signals]

    def _apply(self, signal: Progress) -> Signal:
        count, size = len(signal.waiting) // self.link.size, self.link.size
        rows = signal.waiting[: count * size].reshape(count, size)
        signal.drop(count, size)
        return self.link.function(rows).ravel() if count else NO_SIGNAL
