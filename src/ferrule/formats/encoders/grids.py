"""Rounding four or eight weights at once, to the best point of a grid.

The search is exact. A point's error is the sum of those of its two halves, and far fewer halves occur than points, so
each half is costed once. For each second half, all that remains is to find the cheapest first half that goes with it.
"""

from __future__ import annotations

import operator

import numpy as np
from numpy.typing import NDArray

from ferrule import jit
from ferrule.formats.encoders.lanes import Vectors
from ferrule.formats.encoders.packing import Packer
from ferrule.formats.encoders.rounding import Fit, Line, Rounder, SubBlock, Tally, ratio
from ferrule.formats.terms import Arithmetic, Lookup, Signed, Term
from ferrule.jit import Value, Variable, f32, i32, i64

_TOGETHER = 4  # partners of one second half that one turn of the loop compares
_WORTH_A_MERGE = 4
_TAG_BITS = 7  # a half's number rides in the lowest bits of its cost


def _merge_common_pairs(sets: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Given [set, member], make each pair that many sets hold into one new member, whose cost is the lesser."""
    merges: list[list[np.intp]] = []
    while True:
        together = np.triu(sets.T.astype(np.float32) @ sets, 1)
        if together.max() < _WORTH_A_MERGE:
            return np.array(merges, np.int64), sets
        pair = list(np.unravel_index(together.argmax(), together.shape))
        holders = sets[:, pair].all(axis=1)
        sets = np.column_stack([sets, holders])
        sets[np.ix_(holders, pair)] = False
        merges.append(pair)


class Grid:
    def __init__(self, lookup: Lookup) -> None:
        self.lookup = lookup
        self._points = points = lookup.table
        self.width = points.shape[1]
        self._levels, ranks = np.unique(points, return_inverse=True)
        # A half is numbered by the ranks of its values, as digits.
        self._halves = len(self._levels) ** (self.width // 2)
        assert self._halves <= 1 << _TAG_BITS
        first, second = (ranks.reshape(len(points), 2, -1) @ len(self._levels) ** np.arange(self.width // 2)).T
        self._point_of = np.zeros((self._halves, 1 << _TAG_BITS), np.int32)
        self._point_of[second, first] = np.arange(len(points))
        partners = np.zeros((self._halves, self._halves), bool)
        partners[second, first] = True
        self._merges, partners = _merge_common_pairs(partners)
        turns = [
            [half, *some]
            for half, row in enumerate(partners)
            for some in np.resize(np.flatnonzero(row), (-(-row.sum() // _TOGETHER), _TOGETHER))
        ]
        self._turns = np.array(turns, np.int32)
        self._costs = [Vectors.new(f32, count) for count in reversed(partners.shape)]

    def nearest(self, x: list[Value], importance: list[Value]) -> tuple[Value, list[Value]]:
        """The number and the values of the point with the least weighted squared distance from `x`."""
        lanes, tag_mask = jit.target().lanes, (1 << _TAG_BITS) - 1
        for side, stored in enumerate(self._costs):
            costs = [f32(1e-20, lanes)]  # so that no tagged cost is subnormal
            for i in range(side * self.width // 2, (side + 1) * self.width // 2):
                gaps = [x[i] - level for level in self._levels.tolist()]
                costs = [jit.fma(gap * importance[i], gap, cost) for gap in gaps for cost in costs]
            for half, cost in enumerate(costs):
                stored[half] = cost if side else (cost.view(i32) & ~tag_mask | half).view(f32)
        with jit.loop(len(self._merges)) as merge:
            pair = jit.table(self._merges) + 2 * merge
            self._costs[0][self._halves + merge] = jit.minimum(self._costs[0][pair[0]], self._costs[0][pair[1]])

        least = Variable(f32(float("inf"), lanes))
        best_first, best_second = Variable(i32(0, lanes)), Variable(i32(0, lanes))
        with jit.loop(len(self._turns)) as turn:
            offsets = jit.table(self._turns * np.int32(lanes)) + turn * (1 + _TOGETHER)
            second, *firsts = (
                (self._costs[place == 0].pointer + offsets[place].to(i64)).load(lanes) for place in range(1 + _TOGETHER)
            )
            while len(firsts) > 1:
                firsts = [jit.minimum(a, b) for a, b in zip(firsts[::2], firsts[1::2], strict=True)]
            cost = firsts[0] + second
            better = cost < least.value
            least.value = jit.minimum(cost, least.value)
            best_first.value = jit.select(better, firsts[0].view(i32), best_first.value)
            best_second.value = jit.select(better, offsets[0], best_second.value)

        point = jit.table(self._point_of).gather(best_second.value // lanes << _TAG_BITS | best_first.value & tag_mask)
        quads = [jit.table(self._points).gather(point * self.width + start, i32) for start in range(0, self.width, 4)]
        return point, [(quad << 24 - 8 * byte >> 24).to(f32) for quad in quads for byte in range(4)]


class SignedGridRounder(Rounder):
    """Magnitudes come from the grid, and each eight weights have a byte of signs."""

    def __init__(self, code: Signed) -> None:
        assert isinstance(code.magnitude, Lookup)
        self._code, self._grid = code, Grid(code.magnitude)
        self.lowest, self.highest = code.range

    def round(self, sub: SubBlock, line: Line, packer: Packer | None = None) -> Fit:
        inverse, tally, width = ratio(1.0, line.scale), Tally(), self._grid.width
        with sub.steps(8) as start:
            signs = self._signs(sub.x + start, sub.importance + start)
            with jit.loop(8, step=width) as part:
                places = [start + part + i for i in range(width)]
                flips = [signs >> part.to(i32) + i << 31 for i in range(width)]
                x = [(sub.x[place].view(i32) ^ flip).view(f32) for place, flip in zip(places, flips, strict=True)]
                importance = [sub.importance[place] for place in places]
                point, codes = self._grid.nearest([each * inverse for each in x], importance)
                for place, flip, each, code, weight in zip(places, flips, x, codes, importance, strict=True):
                    tally.add_weight(residual := jit.fma(-line.scale, code, each), code, weight)
                    sub.report(place, (residual.view(i32) ^ flip).view(f32))
                if packer:
                    packer.put(self._grid.lookup.index, sub.first + start + part, point)
            if packer:
                packer.put(self._code.signs, sub.first + start, signs)
        return tally.fit

    def _signs(self, x: Vectors, importance: Vectors) -> Value:
        """A bit for each negative weight. Where their number must be even, the cheapest one gives way."""
        lanes = jit.target().lanes
        signs, odd, cheapest, least = i32(0, lanes), i32(0, lanes), i32(1, lanes), f32(float("inf"), lanes)
        for i in range(8):
            negative = (x[i] < 0).to(i32)
            signs, odd = signs | negative << i, odd ^ negative
            cost = abs(x[i]) * importance[i]  # a wrong sign costs 4 * magnitude * this
            cheapest, least = jit.select(cost < least, 1 << i, cheapest), jit.minimum(cost, least)
        return signs ^ cheapest & -odd if self._code.signs.width == 7 else signs


class ShiftedGridRounder(Rounder):
    """A stored bit moves a run of points up or down together."""

    def __init__(self, points: Lookup, shift: Term) -> None:
        self._grid, self._shift = Grid(points), shift
        self.highest = points.range[1] + shift.range[1]
        self.lowest = -self.highest

    def round(self, sub: SubBlock, line: Line, packer: Packer | None = None) -> Fit:
        inverse, total, run = ratio(1.0, line.scale), Tally(), self._shift.leaves[0].run
        points = Vectors.new(i32, 2 * run // 8)  # [shift, point]
        fits, residuals = Vectors.new(f32, 2 * len(Fit._fields)), Vectors.new(f32, 2 * run)
        low, high = self._shift.range
        with sub.steps(run) as first:
            with jit.loop(2) as side:
                shift, tally = jit.select(side > 0, f32(high), low), Tally()
                with jit.loop(run, step=8) as start:
                    eight, at = sub.part(first + start, 8), side * run + start
                    points[at // 8] = self._point(eight, line, inverse, shift, tally, residuals + at)
                for place, value in enumerate(tally.fit):
                    fits[2 * place + side] = value
            upward = fits[1] < fits[0]
            total.add(Fit(*(jit.select(upward, fits[2 * i + 1], fits[2 * i]) for i in range(len(Fit._fields)))))
            for i in range(run):
                sub.report(first + i, jit.select(upward, residuals[run + i], residuals[i]))
            if packer:
                packer.put(self._shift, sub.first + first, jit.select(upward, f32(high), low))
                for index in range(run // 8):
                    point = jit.select(upward, points[run // 8 + index], points[index])
                    packer.put(self._grid.lookup.index, sub.first + first + 8 * index, point)
        return total.fit

    def _point(self, sub: SubBlock, line: Line, inverse: Value, shift: Value, tally: Tally, left: Vectors) -> Value:
        x, importance = [sub.x[i] for i in range(8)], [sub.importance[i] for i in range(8)]
        point, codes = self._grid.nearest([each * inverse - shift for each in x], importance)
        for i, code in enumerate(codes):
            left[i] = residual = jit.fma(-line.scale, code + shift, x[i])
            tally.add_weight(residual, code + shift, importance[i])
        return point


def grid_rounder(code: Term) -> Rounder | None:
    match code:
        case Signed():
            return SignedGridRounder(code)
        case Arithmetic(operator.add, Lookup() as points, shift):
            return ShiftedGridRounder(points, shift)
    return None


def rounded_together(code: Term) -> int:
    """How many neighbouring weights this code's rounder decides in one step."""
    match code:
        case Signed():
            return 8
        case Arithmetic(operator.add, Lookup(), shift):
            return shift.leaves[0].run
    return 1
