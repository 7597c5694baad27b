"""Choosing the codes of a sub-block once its scale and offset are given, and judging the outcome."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from ferrule import jit
from ferrule.formats.encoders.lanes import Vectors
from ferrule.formats.encoders.levels import Levels
from ferrule.formats.encoders.packing import Packer
from ferrule.jit import Index, Value, Variable, f32


@dataclass(frozen=True)
class SubBlock:
    """Weights that share a scale."""

    x: Vectors
    importance: Vectors
    first: Index  # in its block
    size: int

    def part(self, first: Index, size: int) -> SubBlock:
        return SubBlock(self.x + first, self.importance + first, self.first + first, size)

    def steps(self, together: int) -> AbstractContextManager[Index]:
        """The first of each so many weights that are rounded together. Read `x` within the step."""
        return jit.loop(self.size, step=together)

    def report(self, i: Index, residual: Value) -> None:
        """What rounding took from a weight of this step."""


class Line(NamedTuple):
    """weight = scale * code - offset."""

    scale: Value
    offset: Value


class Fit(NamedTuple):
    """Importance-weighted sums, over some weights, of the residual r and the code q. They tell how to mend a line."""

    rr: Value  # the error
    rq: Value
    qq: Value
    r: Value
    q: Value
    one: Value

    def stretched(self, by: Line) -> Fit:
        """The sums for a line that is multiplied by these sub-scales."""
        a, b = by
        return Fit(self.rr, self.rq * a, self.qq * a * a, self.r * b, self.q * a * b, self.one * b * b)


class Tally:
    """A Fit that is being summed in a loop."""

    def __init__(self) -> None:
        self._sums = [Variable(f32(0, jit.target().lanes)) for _ in Fit._fields]

    def add(self, fit: Fit) -> None:
        for total, part in zip(self._sums, fit, strict=True):
            total.value += part

    def add_weight(self, residual: Value, code: Value, importance: Value) -> None:
        r, q = residual * importance, code * importance
        for total, (a, b) in zip(self._sums, [(r, residual), (r, code), (q, code)], strict=False):
            total.value = jit.fma(a, b, total.value)
        for total, part in zip(self._sums[3:], (r, q, importance), strict=True):
            total.value += part

    @property
    def fit(self) -> Fit:
        return Fit(*(total.value for total in self._sums))


def ratio(a: Value | float, b: Value) -> Value:
    """a / b, or 0 where b is too small to divide by."""
    return jit.select(abs(b) > 1e-30, a / b, 0)


class Rounder:
    lowest: float
    highest: float

    def round(self, sub: SubBlock, line: Line, packer: Packer | None = None) -> Fit:
        """Choose the best codes for this line, and hand them to `packer` if there is one."""
        raise NotImplementedError


class ScalarRounder(Rounder):
    """Each weight goes to its nearest level."""

    def __init__(self, levels: Levels, has_offset: bool) -> None:
        self._levels, self._has_offset = levels, has_offset
        self.lowest, self.highest = levels.lowest, levels.highest

    def round(self, sub: SubBlock, line: Line, packer: Packer | None = None) -> Fit:
        inverse, tally = ratio(1.0, line.scale), Tally()
        with sub.steps(1) as i:
            x = sub.x[i] + line.offset if self._has_offset else sub.x[i]
            code, rank = self._levels.nearest(x * inverse)
            sub.report(i, residual := jit.fma(-line.scale, code, x))
            tally.add_weight(residual, code, sub.importance[i])
            if packer:
                self._levels.store(packer, sub.first + i, rank)
        return tally.fit
