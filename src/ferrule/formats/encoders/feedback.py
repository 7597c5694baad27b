"""Error feedback: what rounding a weight loses is made up for by the weights of its row that are yet to be rounded.

`spread[i, j]` is the share of column i's residual that column j takes on. It is 0 unless i is rounded before j, so the
order within a block is free. Blocks go from left to right. Each lane holds a row.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ferrule import jit
from ferrule.formats.encoders.lanes import Vectors
from ferrule.formats.encoders.rounding import SubBlock
from ferrule.jit import Index, Pointer, Value, Variable, f32, i64

PANEL = 8  # columns of `spread` that are stored together: [column // PANEL, i, column % PANEL]


@dataclass(frozen=True)
class Feedback:
    """For the block that starts at column `start`."""

    spread: Pointer
    order: Pointer  # the columns, as they are rounded
    residuals: Vectors  # of the whole row
    row_length: Value
    start: Value

    def take_on(self, x: Vectors, first: Index, count: int, source: Index, sources: Index) -> None:
        """`x` holds `count` columns of the row from `first` on. They take on the residuals of so many from `source`."""
        with jit.loop(count, step=PANEL) as column:
            shares = self.spread + (first + column) * self.row_length
            totals = [Variable(x[column + j]) for j in range(PANEL)]
            with jit.loop(source + sources, start=source) as i:
                residual, own = self.residuals[i], shares + i * PANEL
                for j, total in enumerate(totals):
                    total.value = jit.fma(residual, own[j], total.value)
            for j, total in enumerate(totals):
                x[column + j] = total.value

    @contextmanager
    def sub_blocks(self, block: SubBlock, size: int) -> Iterator[tuple[SubBlock, SubBlock]]:
        """Each in its turn, without feedback and with it. The last rounding with it is the one that counts."""
        with jit.loop(block.size, step=size) as turn:
            order = self.order + (self.start + turn)
            column = order[0].to(i64) // size * size
            plain = block.part(column - self.start, size)
            trial = Vectors.new(f32, size)
            own = replace(self, order=order, start=column)
            yield plain, _Fed(trial, plain.importance, plain.first, size, self.residuals + column, plain.x, own)
            if size < block.size:
                self.take_on(block.x, self.start, block.size, column, size)


@dataclass(frozen=True)
class _Fed(SubBlock):
    residuals: Vectors
    given: Vectors  # `x` before any of it was rounded
    feedback: Feedback

    @contextmanager
    def steps(self, together: int) -> Iterator[Index]:
        start = self.feedback.start
        with jit.loop(self.size) as i:
            self.x[i] = self.given[i]
        with jit.loop(self.size, step=together) as turn:
            column = self.feedback.order[turn].to(i64)
            yield column - start
            if together < self.size:
                self.feedback.take_on(self.x, start, self.size, column, together)

    def report(self, i: Index, residual: Value) -> None:
        self.residuals[i] = residual
