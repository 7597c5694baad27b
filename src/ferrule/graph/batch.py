"""One step's work. Prompts, generation and concurrent requests differ only in what a Batch holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.graph.ops import Axis, Rope, Store


class Snapshot(NamedTuple):
    """After so many of a run's rows, its state is also written to another slot."""

    rows: int
    slot: int


class Run(NamedTuple):
    """Consecutive positions of one sequence."""

    position: int  # of the first row
    rows: int
    pages: Sequence[int]  # of the sequence, these rows included
    outputs: int  # how many of the last rows give a result
    window_pages: Sequence[int] = ()  # likewise, from `first_window_page` on
    first_window_page: int = 0  # earlier ones lie behind every window
    slot: int = 0  # its state starts afresh at position 0
    snapshot: Snapshot | None = None
    long: bool = False  # see Rope
    padding: Fraction = Fraction(0)  # how many of the rows, perhaps in part, lie past the end of the signal

    def pages_in(self, store: Store) -> tuple[int, Sequence[int]]:
        """The place in the sequence of the first one, and their numbers."""
        return (0, self.pages) if store is Store.PAGES else (self.first_window_page, self.window_pages)

    def length(self, axis: Axis) -> int:
        return self.rows if axis is Axis.ROWS else self.outputs


@dataclass(frozen=True)
class Batch:
    """Runs of different sequences, whose rows are packed in this order."""

    runs: Sequence[Run]

    def __post_init__(self) -> None:
        for run in self.runs:
            assert run.position >= 0 and run.rows > 0 and 0 <= run.outputs <= run.rows
            assert run.slot >= 0 and 0 <= run.padding < run.rows
            assert min(run.pages, default=0) >= 0 and min(run.window_pages, default=0) >= 0
            assert not run.snapshot or (0 < run.snapshot.rows <= run.rows and run.snapshot.slot != run.slot)

    def length(self, axis: Axis) -> int:
        return sum(run.length(axis) for run in self.runs)

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each run."""
        starts = [0]
        for run in self.runs[:-1]:
            starts.append(starts[-1] + run.rows)
        return starts

    def positions(self, axis: Axis = Axis.ROWS) -> NDArray[np.int64]:
        ends = [(run.position + run.rows, run.length(axis)) for run in self.runs]
        return np.array([position for end, count in ends for position in range(end - count, end)], np.int64)

    def turns(self, op: Rope, axis: Axis) -> NDArray[np.complex128]:
        counts = [run.length(axis) for run in self.runs]
        return op.turns(
            self.positions(axis), np.repeat([run.long for run in self.runs], counts) if op.long_after else False
        )

    @property
    def output_rows(self) -> NDArray[np.int64]:
        ends = [(start + run.rows, run.outputs) for start, run in zip(self.starts, self.runs, strict=True)]
        return np.array([row for end, count in ends for row in range(end - count, end)], np.int64)
