"""Kernels whose result has a row for each of their input's."""

from __future__ import annotations

import math
from typing import NamedTuple

from ferrule.backends.cuda.kernels.ends import End, Given
from ferrule.backends.cuda.language import Value, Variable, f32, f64, indices, loop, power_of_two, tl, zeros
from ferrule.graph.ops import Norm

STRIP = 1024  # values an item
MIXED = 256


class Strip(NamedTuple):
    """Neighbouring values of the result, which may span rows."""

    row: Value
    column: Value
    mask: Value
    place: Value

    @staticmethod
    def of(item: Value, end: End, rows: Value) -> Strip:
        place = item.wide * STRIP + indices(STRIP)
        return Strip(place // end.width, place % end.width, place < rows.wide * end.width, place)


def map_rows(item: Value, end: End, rows: Given, x: Given, parts: int) -> None:
    """The end does the work. `x` is [part, row, column], and the parts are added up first."""
    strip = Strip.of(item, end, rows)
    first, *others = ((x + part * rows.wide * end.width + strip.place).load(strip.mask) for part in range(parts))
    end.put(sum(others, first), *strip)


def slice_rows(item: Value, end: End, rows: Given, x: Given, start: int, stride: int) -> None:
    strip = Strip.of(item, end, rows)
    end.put((x + strip.row * stride + start + strip.column).load(strip.mask), *strip)


def select_rows(item: Value, end: End, rows: Given, x: Given, chosen: Given) -> None:
    strip = Strip.of(item, end, rows)
    end.put((x + (chosen + strip.row).load(strip.mask) * end.width + strip.column).load(strip.mask), *strip)


def mean_rows(item: Value, end: End, x: Given, ranges: Given) -> None:
    """`ranges` has the first row and the number of rows of each mean."""
    strips = math.ceil(end.width / MIXED)
    row, columns, total = item // strips, item % strips * MIXED + indices(MIXED), Variable(zeros(16, MIXED))
    first, count = ((ranges + 2 * row + field).load() for field in range(2))
    with loop(count, step=16) as start:
        rows = (start + indices(16))[:, None]
        total.value += (x + (first + rows).wide * end.width + columns[None, :]).load(
            (rows < count) & (columns[None, :] < end.width)
        )
    end.put(total.value.sum() / count.to(f32), row, columns, columns < end.width)


def whole_rows_an_item(width: int) -> int:
    return max(STRIP // power_of_two(width), 1)


def whole_rows(item: Value, end: End, count: Given, x: Given, gain: Given, norm: Norm | None) -> None:
    height = whole_rows_an_item(end.width)
    rows, columns = (item * height + indices(height))[:, None], indices(power_of_two(end.width))[None, :]
    mask = (rows < count) & (columns < end.width)
    values = (x + rows.wide * end.width + columns).load(mask)
    if norm:
        gains = (gain + columns).load(columns < end.width)
        if norm.centred:
            values = tl.where(mask, values - values.sum(1, keep=True) / float(end.width), 0.0)
        values = values * tl.rsqrt((values * values).sum(1, keep=True) / float(end.width) + norm.epsilon) * gains
    end.put(values, rows, columns, mask)


def top_k(row: Value, end: End, scores: Given, experts: int) -> None:
    """NaN counts as the greatest, so that it reaches the result."""
    ids = indices(power_of_two(experts))
    values, left = (scores + row.wide * experts + ids).load(ids < experts), Variable(ids < experts)
    values = tl.where(values.equals(values), values, math.inf)
    with loop(end.width) as rank:
        best = left.value & values.equals(tl.where(left.value, values, -math.inf).max())
        first = experts - tl.where(best, experts - ids, 0).max()
        (end.y + row.wide * end.width + rank).store(first)
        left.value &= ids.differs(first)


def mix(item: Value, end: End, y: Given, scores: Given, chosen: Given, experts: int, count: int) -> None:
    strips = math.ceil(end.width / MIXED)
    row, columns, ranks = (item // strips).wide, item % strips * MIXED + indices(MIXED), indices(power_of_two(count))
    ids = (chosen + row * count + ranks).load(ranks < count)
    given = tl.where(ranks < count, (scores + row * experts + ids).load(), -math.inf)
    shares = tl.exp(given - given.max())
    mask = (ranks[:, None] < count) & (columns[None, :] < end.width)
    values = (y + (row * count + ranks[:, None]) * end.width + columns[None, :]).load(mask)
    end.put((values * (shares / shares.sum())[:, None]).sum(), row, columns, columns < end.width)


def turns(item: Value, end: End, rows: Given, positions: Given, speeds: Given, gains: tuple[float, float, int]) -> None:
    """[row, cosines then sines], of `Rope.turns`. `positions` is [row, position then whether the run is long].

    `speeds` is in whole turns and float64, which keeps a position in the millions exact.
    """
    strip, pairs, (gain, growth, period) = Strip.of(item, end, rows), end.width // 2, gains
    position, long = ((positions + 2 * strip.row + field).load(strip.mask) for field in range(2))
    turned = position.to(f64) * (speeds + long * pairs + strip.column % pairs).load()
    turned += tl.where(strip.column < pairs, 0.25, 0.0).to(f64)
    value = tl.sin((turned - tl.floor(turned + 0.5)).to(f32) * math.tau) * gain
    end.put(value * (1.0 + growth * tl.log((position // period + 1).to(f32))) if growth else value, *strip)


class Heads(NamedTuple):
    """[row, head, column], perhaps turned as it is read."""

    x: Given
    heads: int
    width: int
    turns: Given = None
    pairs: int = 0
    interleaved: bool = False

    def load(self, row: Value, head: Value, column: Value, mask: Value) -> Value:
        start, pairs = self.x + (row.wide * self.heads + head) * self.width, self.pairs
        own = (start + column).load(mask)
        if not self.turns:
            return own
        second = (column & 1).equals(1) if self.interleaved else column >= pairs
        pair = column >> 1 if self.interleaved else column % pairs
        turned = mask & (column < 2 * pairs)
        other = (start + (column ^ 1 if self.interleaved else (column + pairs) % (2 * pairs))).load(turned)
        cosine, sine = ((self.turns + row.wide * (2 * pairs) + at + pair).like(own).load(turned) for at in (0, pairs))
        return tl.where(column < 2 * pairs, own * cosine + tl.where(second, other, other * -1.0) * sine, own)


def rope(item: Value, end: End, rows: Given, x: Heads) -> None:
    strip = Strip.of(item, end, rows)
    end.put(x.load(strip.row // x.heads, strip.row % x.heads, strip.column, strip.mask), *strip)
