"""The search for a block's scales.

First each sub-block gets the line that suits it best: several guesses are each rounded and mended by least squares.
Formats with small integer sub-scales then try the neighbours of each ideal one, and refit the block's own scale.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ferrule import jit
from ferrule.formats.description import BlockFormat
from ferrule.formats.encoders.grids import grid_rounder
from ferrule.formats.encoders.lanes import Vectors
from ferrule.formats.encoders.levels import Levels, levels_of
from ferrule.formats.encoders.packing import Packer, representable
from ferrule.formats.encoders.rounding import Fit, Line, ScalarRounder, SubBlock, Tally, ratio
from ferrule.formats.reals import is_finite
from ferrule.formats.terms import Lookup
from ferrule.jit import Index, Value, Variable, f32


@dataclass(frozen=True)
class Effort:
    """How widely to search."""

    reaches: Sequence[float]  # guesses: the extreme weight is put at this multiple of the extreme code
    polish: int = 1  # further turns of rounding and mending
    neighbours: int = 1  # sub-scales tried on each side of the ideal one
    rounds: int = 1  # of choosing sub-scales and refitting the block's scale
    code_limit: int | None = None
    stress: float = 0.5  # how much more a weight of the usual size counts than a zero
    # Least squares shrinks a matrix by about its relative error, and that compounds through a model. Where importance
    # was measured, `stress` does less against it, and the scales are multiplied by this.
    gain: float = 1.0


class Best:
    """The values that came with the least error so far."""

    def __init__(self, *initial: Value) -> None:
        self._error = Variable(f32(float("inf"), jit.target().lanes))
        self._kept = [Variable(value) for value in initial]

    def offer(self, error: Value, *values: Value) -> None:
        better = error < self._error.value
        for kept, value in zip([self._error, *self._kept], [error, *values], strict=True):
            kept.value = jit.select(better, value, kept.value)

    @property
    def values(self) -> list[Value]:
        return [kept.value for kept in self._kept]


class Search:
    def __init__(self, format: BlockFormat, effort: Effort, block: SubBlock) -> None:
        self._effort, self._block = effort, block
        self._weight = weight = format.weight
        self._rounder = grid_rounder(weight.code) or ScalarRounder(
            levels_of(weight.code, effort.code_limit), bool(weight.offset)
        )
        self._size = format.run(weight.scale, weight.subscale)
        self._count = format.weights // self._size
        self._zero = f32(0, jit.target().lanes)
        self._subscales = levels_of(weight.subscale) if weight.subscale.leaves else None
        self._suboffsets = levels_of(weight.suboffset) if weight.suboffset.leaves else None

    def encode(self, packer: Packer, measured: Value) -> Value:
        """Fill `packer`, and tell for each block whether its scales fit their type."""
        if isinstance(self._weight.scale, Lookup):
            return self._with_listed_scales(levels_of(self._weight.scale), packer)
        line = self._with_subscales(self._subscales, packer) if self._subscales else self._with_one_scale(packer)
        if self._effort.gain != 1:
            gain = jit.select(measured > 0, f32(self._effort.gain), 1)
            line = self._stored(Line(line.scale * gain, line.offset * gain))
        packer.put(self._weight.scale, 0, line.scale)
        if self._weight.offset:
            packer.put(self._weight.offset, 0, line.offset)
        return is_finite(line.scale) & is_finite(line.offset)

    @contextmanager
    def _sub_blocks(self) -> Iterator[tuple[Index, SubBlock]]:
        with jit.loop(self._count) as index:
            yield index, self._block.part(index * self._size, self._size)

    @contextmanager
    def _final_sub_blocks(self) -> Iterator[tuple[SubBlock, SubBlock]]:
        """Each as it stands, and as its rounder is to see it."""
        with self._sub_blocks() as (_, sub):
            yield sub, sub

    def _with_one_scale(self, packer: Packer) -> Line:
        line = self._stored(self._ideal(self._block))
        self._rounder.round(self._block, line, packer)
        return line

    def _stored(self, line: Line) -> Line:
        offset = representable(self._weight.offset, line.offset) if self._weight.offset else self._zero
        return Line(representable(self._weight.scale, line.scale), offset)

    def _extremes(self, sub: SubBlock) -> tuple[Value, Value]:
        least, most = Variable(sub.x[0]), Variable(sub.x[0])
        with jit.loop(sub.size) as i:
            least.value, most.value = jit.minimum(least.value, sub.x[i]), jit.maximum(most.value, sub.x[i])
        return least.value, most.value

    def _guess(self, least: Value, most: Value, reach: Value) -> Line:
        lowest, highest = self._rounder.lowest, self._rounder.highest
        if self._weight.offset:
            least = jit.minimum(least, 0) if self._suboffsets else least  # sub-offsets have no sign
            return Line((most - least) / (reach * highest), -least)
        if lowest == -highest:
            return Line(jit.maximum(most, -least) / (reach * highest), self._zero)
        # One side has more codes: a positive reach puts the extreme weight there, a negative one on the other side.
        long, short = (lowest, highest) if -lowest > highest else (highest, lowest)
        peak = jit.select(most > -least, most, least)
        return Line(peak / (abs(reach) * jit.select(reach > 0, f32(long), short)), self._zero)

    def _mended(self, line: Line, fit: Fit) -> tuple[Value, Line]:
        """The error of the least-squares line for the codes behind `fit`, and that line."""
        if not self._weight.offset:
            step = ratio(fit.rq, fit.qq)
            return fit.rr - step * fit.rq, Line(line.scale + step, line.offset)
        spread = fit.qq * fit.one - fit.q * fit.q
        step = jit.select(spread > 1e-5 * fit.qq * fit.one, (fit.rq * fit.one - fit.r * fit.q) / spread, 0)
        shift = ratio(step * fit.q - fit.r, fit.one)
        if self._suboffsets:
            negative = line.offset + shift < 0
            shift = jit.select(negative, -line.offset, shift)
            step = jit.select(negative, ratio(fit.rq + shift * fit.q, fit.qq), step)
        change = step * (step * fit.qq - 2 * fit.rq) + shift * (shift * fit.one + 2 * (fit.r - step * fit.q))
        return fit.rr + change, Line(line.scale + step, line.offset + shift)

    def _ideal(self, sub: SubBlock) -> Line:
        reaches, (least, most) = self._effort.reaches, self._extremes(sub)
        best = Best(*self._guess(least, most, f32(1)))
        with jit.loop(len(reaches) + self._effort.polish) as turn:
            reach = jit.table(np.array(reaches, np.float32))[jit.minimum(turn, len(reaches) - 1)]
            pairs = zip(self._guess(least, most, reach), best.values, strict=True)
            line = Line(*(jit.select(turn < len(reaches), guess, kept) for guess, kept in pairs))
            error, mended = self._mended(line, self._rounder.round(sub, line))
            best.offer(error, *mended)
        return Line(*best.values)

    def _best_neighbours(self, sub: SubBlock, block: Line, scales: Levels, ranks: Line) -> tuple[Line, Fit]:
        """Try the sub-scales, and any sub-offsets, around these ranks. Returns the best ranks."""
        around = range(-self._effort.neighbours, self._effort.neighbours + 1)
        steps = np.array(list(itertools.product(around, around if self._suboffsets else [0])), np.float32)
        best = Best(*ranks, *[self._zero] * len(Fit._fields))
        with jit.loop(len(steps)) as turn:
            step, offsets = jit.table(steps) + 2 * turn, self._suboffsets
            tried = Line(
                jit.clamp(ranks.scale + step[0], 0, scales.count - 1),
                jit.clamp(ranks.offset + step[1], 0, offsets.count - 1) if offsets else self._zero,
            )
            fit = self._rounder.round(sub, self._line(block, scales, tried))
            best.offer(fit.rr, *tried, *fit)
        return Line(*best.values[:2]), Fit(*best.values[2:])

    def _factors(self, scales: Levels, ranks: Line) -> Line:
        return Line(scales.at(ranks.scale), self._suboffsets.at(ranks.offset) if self._suboffsets else self._zero)

    def _line(self, block: Line, scales: Levels, ranks: Line) -> Line:
        factors = self._factors(scales, ranks)
        return Line(block.scale * factors.scale, block.offset * factors.offset)

    def _keep(self, sub: SubBlock, block: Line, scales: Levels, ranks: Line, packer: Packer) -> None:
        self._rounder.round(sub, self._line(block, scales, ranks), packer)
        scales.store(packer, sub.first, ranks.scale)
        if self._suboffsets:
            self._suboffsets.store(packer, sub.first, ranks.offset)

    def _with_listed_scales(self, scales: Levels, packer: Packer) -> Value:
        unit, largest = Line(self._zero + 1, self._zero), Variable(self._zero)
        with self._final_sub_blocks() as (plain, sub):
            needed = self._guess(*self._extremes(plain), f32(1)).scale
            largest.value = jit.maximum(largest.value, needed)
            ranks, _ = self._best_neighbours(sub, unit, scales, Line(scales.nearest(needed)[1], self._zero))
            self._keep(sub, unit, scales, ranks, packer)
        return largest.value <= scales.highest

    def _ideal_lines(self, scales: Levels, first: Vectors, second: Vectors) -> Line:
        """Store each sub-block's scale and offset. Returns the block's line that reaches them all."""
        peak, largest_offset = Variable(self._zero), Variable(self._zero)
        with self._sub_blocks() as (index, sub):
            first[index], second[index] = ideal = self._ideal(sub)
            peak.value = jit.select(abs(ideal.scale) > abs(peak.value), ideal.scale, peak.value)
            largest_offset.value = jit.maximum(ideal.offset, largest_offset.value)
        offsets, extreme = self._suboffsets, max(scales.lowest, scales.highest, key=abs)
        return self._stored(Line(peak.value / extreme, largest_offset.value / (offsets.highest if offsets else 1)))

    def _nearest_ranks(self, ideal: Line, block: Line, scales: Levels) -> Line:
        offset = self._suboffsets.nearest(ratio(ideal.offset, block.offset))[1] if self._suboffsets else self._zero
        return Line(scales.nearest(ratio(ideal.scale, block.scale))[1], offset)

    def _with_subscales(self, scales: Levels, packer: Packer) -> Line:
        first, second = Vectors.new(f32, self._count), Vectors.new(f32, self._count)  # ideal lines, later ranks
        start = self._ideal_lines(scales, first, second)
        with self._sub_blocks() as (index, _):
            first[index], second[index] = self._nearest_ranks(Line(first[index], second[index]), start, scales)

        kept = [Variable(part) for part in start]
        with jit.loop(self._effort.rounds):
            block, tally = Line(*(part.value for part in kept)), Tally()
            with self._sub_blocks() as (index, sub):
                ranks, fit = self._best_neighbours(sub, block, scales, Line(first[index], second[index]))
                first[index], second[index] = ranks
                tally.add(fit.stretched(self._factors(scales, ranks)))
            for part, value in zip(kept, self._stored(self._mended(block, tally.fit)[1]), strict=True):
                part.value = value

        block = Line(*(part.value for part in kept))
        with self._sub_blocks() as (index, sub):
            self._keep(sub, block, scales, Line(first[index], second[index]), packer)
        return block
