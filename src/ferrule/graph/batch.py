"""One step's work. Prompts, generation and concurrent requests differ only in what a Batch holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.graph.ops import Axis


class Run(NamedTuple):
    """Consecutive positions of one sequence."""

    position: int  # of the first row
    rows: int
    pages: Sequence[int]  # of the sequence from `first_page` on, these rows included
    outputs: int  # how many of the last rows give a result
    first_page: int = 0  # earlier ones lie behind every attention window
    slot: int = 0  # holds the sequence's state of fixed size, which starts afresh at position 0
    padding: Fraction = Fraction(0)  # how many of the rows, perhaps in part, lie past the end of the signal


@dataclass(frozen=True)
class Batch:
    """Runs of different sequences, whose rows are packed in this order."""

    runs: Sequence[Run]

    def __post_init__(self) -> None:
        for run in self.runs:
            assert run.position >= 0 and run.rows > 0 and 0 <= run.outputs <= run.rows
            assert run.slot >= 0 and 0 <= run.padding < run.rows and min(run.pages, default=0) >= 0

    def length(self, axis: Axis) -> int:
        return sum(run.rows if axis is Axis.ROWS else run.outputs for run in self.runs)

    @property
    def starts(self) -> list[int]:
        """The first row of each run."""
        starts = [0]
        for run in self.runs[:-1]:
            starts.append(starts[-1] + run.rows)
        return starts

    @property
    def positions(self) -> NDArray[np.int64]:
        return np.array([position for run in self.runs for position in range(run.position, run.position + run.rows)])

    @property
    def output_rows(self) -> NDArray[np.int64]:
        ends = [(start + run.rows, run.outputs) for start, run in zip(self.starts, self.runs, strict=True)]
        return np.array([row for end, count in ends for row in range(end - count, end)], np.int64)
