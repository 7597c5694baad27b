"""The values that a code or a small scale can take, in rising order. A *rank* is a place in that order."""

from __future__ import annotations

import itertools

import numpy as np

from ferrule import jit
from ferrule.formats.encoders.packing import Packer
from ferrule.formats.terms import Lookup, Term, Trit
from ferrule.jit import Index, Value, f32, i32


class Levels:
    lowest: float
    highest: float
    count: int

    def nearest(self, x: Value) -> tuple[Value, Value]:
        """The level nearest to `x`, and its rank as a float."""
        raise NotImplementedError

    def at(self, rank: Value) -> Value:
        raise NotImplementedError

    def store(self, packer: Packer, weight: Index, rank: Value) -> None:
        raise NotImplementedError


class EvenLevels(Levels):
    def __init__(self, term: Term, limit: int | None) -> None:
        self._term = term
        self.lowest, self.highest = term.range
        stored = 3 if any(isinstance(operand, Trit) for operand in term.operands) else 1 << term.leaves[0].width
        self._step = (self.highest - self.lowest) / (stored - 1)
        if limit:
            self.lowest, self.highest = max(self.lowest, -limit), min(self.highest, limit)
        self.count = int((self.highest - self.lowest) / self._step) + 1

    def nearest(self, x: Value) -> tuple[Value, Value]:
        if self._step == 1:
            level = jit.nearest(jit.clamp(x, self.lowest, self.highest))
            return level, level - self.lowest
        rank = jit.nearest(jit.clamp((x - self.lowest) * (1 / self._step), 0, self.count - 1))
        return self.at(rank), rank

    def at(self, rank: Value) -> Value:
        return jit.fma(rank, self._step, self.lowest)

    def store(self, packer: Packer, weight: Index, rank: Value) -> None:
        packer.put(self._term, weight, self.at(rank))


class TableLevels(Levels):
    def __init__(self, term: Lookup) -> None:
        self._term = term
        entries = term.table[:, 0].astype(np.float32)
        if term.table.dtype.kind == "f":
            entries = entries[:255]  # in both tables of scales, other programs take the last byte for NaN
        self._values, self._stored = np.unique(entries, return_index=True)
        self.lowest, self.highest, self.count = float(self._values[0]), float(self._values[-1]), len(self._values)

    def nearest(self, x: Value) -> tuple[Value, Value]:
        level, rank = f32(self.lowest, x.lanes), f32(0, x.lanes)
        for place, (below, above) in enumerate(itertools.pairwise(self._values.tolist()), 1):
            beyond = x > float(np.float32((below + above) / 2))
            level, rank = jit.select(beyond, above, level), jit.select(beyond, place, rank)
        return level, rank

    def at(self, rank: Value) -> Value:
        return jit.table(self._values).gather(rank.to(i32))

    def store(self, packer: Packer, weight: Index, rank: Value) -> None:
        packer.put(self._term.index, weight, jit.table(self._stored.astype(np.int32)).gather(rank.to(i32)))


def levels_of(term: Term, limit: int | None = None) -> Levels:
    """`limit` rules out codes of a greater magnitude."""
    return TableLevels(term) if isinstance(term, Lookup) else EvenLevels(term, limit)
