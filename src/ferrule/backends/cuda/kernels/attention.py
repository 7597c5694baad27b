"""Paged flash attention. An item takes the heads that share a cache head through a part of the history."""

from __future__ import annotations

import math
from typing import NamedTuple

from ferrule.backends.cuda.kernels.ends import GROUP, End, Given, to_bytes
from ferrule.backends.cuda.kernels.rowwise import STRIP, Heads
from ferrule.backends.cuda.kernels.tables import ADDRESS_UNIT, Tile, state_at
from ferrule.backends.cuda.language import (
    Value,
    Variable,
    below,
    both,
    ceil_div,
    dot,
    f16,
    f32,
    i8,
    indices,
    loop,
    power_of_two,
    tl,
    when,
    zeros,
)
from ferrule.formats.reals import F32
from ferrule.formats.tensor_types import TensorType
from ferrule.graph.ops import PAGE_TOKENS

_LOG2_E = math.log2(math.e)
_NO_SCORE = -1e30  # finite, so that the difference of two is


class Entries(NamedTuple):
    """A page's keys or its values: [head, token, column]. In Q8_0, [head, token, group] scales follow."""

    place: Given
    kind: TensorType
    heads: int
    width: int

    @property
    def padded(self) -> int:
        return power_of_two(self.width, GROUP if self.kind.quantized else 16)

    def _at(self, page: Value, entry: Value, column: Value) -> Value:
        dtype = i8 if self.kind.quantized else f32 if self.kind is F32 else f16
        return state_at(page, self.place, dtype) + entry * self.width + column

    def _scales(self, page: Value, entry: Value, group: Value) -> Value:
        start = state_at(page, self.place + self.heads * PAGE_TOKENS * self.width // ADDRESS_UNIT)
        return start + entry * ceil_div(self.width, GROUP) + group

    def store(self, page: Value, head: Value, token: Value, column: Value, values: Value, mask: Value) -> None:
        entry = head * PAGE_TOKENS + token
        if self.kind.quantized:
            codes, scales = to_bytes(values.in_groups(GROUP))
            starts, wanted = self._scales(page, entry, column // GROUP), mask & (column % GROUP).equals(0)
            starts.in_groups(GROUP).store(scales.like(codes), wanted.in_groups(GROUP))
            self._at(page, entry, column).in_groups(GROUP).store(codes.to(i8), mask.in_groups(GROUP))
        else:
            self._at(page, entry, column).store(values, mask)

    def load(self, page: Value, head: Value, tokens: Value, count: int, mask: Value | None) -> Value:
        """[token, column]"""
        entries, columns = head * PAGE_TOKENS + tokens[:, None], indices(self.padded)[None, :]
        stored = self._at(page, entries, columns).load(both(mask, below(columns, self.width, self.padded)))
        if not self.kind.quantized:
            return stored
        groups = indices(self.padded // GROUP)[None, :]
        scales = self._scales(page, entries, groups).load(both(mask, groups * GROUP < self.width))
        grouped = tl.reshape(stored, (count, self.padded // GROUP, GROUP)).to(f32) * scales[:, :, None]
        return tl.reshape(grouped.to(f16), (count, self.padded))


def entries_an_item(entries: Entries) -> int:
    return max(STRIP // entries.padded, 1)


def write_cache(item: Value, _: End, rows: Given, places: Given, x: Heads, entries: Entries) -> None:
    """`places` is [row, page then token]."""
    count = entries_an_item(entries)
    own, columns = (item * count + indices(count))[:, None], indices(entries.padded)[None, :]
    row, head = own // x.heads, own % x.heads
    page, token = ((places + 2 * row + field).load(row < rows) for field in range(2))
    mask = (page > 0) & (columns < x.width)
    entries.store(page, head, token, columns, x.load(row, head, columns, mask), mask)


class Sight(NamedTuple):
    """Which positions a query sees, and how many queries and keys meet at once."""

    window: int | None
    causal: bool
    queries: int
    keys: int

    def bounds(self, tile: Tile) -> tuple[Value | int, Value]:
        last = tile.position + tile.rows
        stop = last if self.causal else tl.minimum(tile.end, last - 1 + self.window) if self.window else tile.end
        return tl.maximum(tile.position + 1 - self.window, 0) if self.window else 0, stop

    def sees(self, back: Value, written: Value) -> Value:
        seen = back >= 0 if self.causal else written
        return seen & (tl.abs(back) < self.window) if self.window else seen


def attend(
    item: Value,
    end: End,
    tiles: Given,
    pages: Given,
    q: Heads,
    keys: Entries,
    values: Entries,
    sinks: Given,
    parts: Given,
    scale: float,
    sight: Sight,
) -> None:
    """With `parts`, a row of the result is [head, part, sums then the greatest score then the sum of shares]."""
    index, part = (item // parts, item % parts) if parts else (item, 0)
    tile, head, group = Tile.of(tiles, index // keys.heads), index % keys.heads, q.heads // keys.heads
    with when(tile.rows > 0):
        half, queries = keys.kind is not F32, indices(sight.queries)[:, None]
        inner, heads, columns = queries // group, head * group + queries % group, indices(keys.padded)[None, :]
        rows, wanted = tile.first_row + inner, inner < tile.rows
        query = q.load(rows, heads, columns, wanted & (columns < q.width))
        peak = tl.maximum(tl.abs(query).max(1, keep=True), 1e-30)  # a query may leave F16's range
        query, factor = ((query / peak).to(f16), peak * (scale * _LOG2_E)) if half else (query, scale * _LOG2_E)

        low, stop = sight.bounds(tile)
        first, last = low // sight.keys, ceil_div(stop, sight.keys)
        if parts:
            share = ceil_div(last - first, parts)
            first, last = first + part * share, tl.minimum(first + (part + 1) * share, last)
        greatest, shares = Variable(zeros(sight.queries) + _NO_SCORE), Variable(zeros(sight.queries))
        total = Variable(zeros(sight.queries, values.padded))
        with loop(last, start=first) as block:
            page = (pages + tile.pages + block // (PAGE_TOKENS // sight.keys)).load()
            tokens = block % (PAGE_TOKENS // sight.keys) * sight.keys + indices(sight.keys)
            positions = block * sight.keys + indices(sight.keys)
            key = keys.load(page, head, tokens, sight.keys, None)
            seen = sight.sees(tile.position + inner - positions[None, :], positions[None, :] < stop)
            scores = tl.where(seen, dot(query, tl.permute(key, (1, 0)), None, half=half) * factor, -math.inf)
            raised = tl.maximum(greatest.value, scores.max(1))
            fresh, kept = tl.exp2(scores - raised[:, None]), tl.exp2(greatest.value - raised)
            value = values.load(page, head, tokens, sight.keys, positions[:, None] < stop)  # the rest may be NaN
            total.value = dot(fresh.to(f16) if half else fresh, value, total.value * kept[:, None], half=half)
            greatest.value, shares.value = raised, shares.value * kept + fresh.sum(1)

        columns, own = indices(values.padded)[None, :], rows * q.heads + heads
        mask, top, weight = wanted & (columns < values.width), greatest.value[:, None], shares.value[:, None]
        if parts:
            out = end.y + (own.wide * parts + part) * end.width
            (out + columns).store(total.value, mask)
            (out + values.width).store(top, wanted)
            (out + values.width + 1).store(weight, wanted)
        else:
            end.put(total.value / _with_sink(weight, top, sinks, heads), own, columns, mask)


def _with_sink(shares: Value, greatest: Value, sinks: Given, head: Value) -> Value:
    return shares + tl.exp2((sinks + head).load() * _LOG2_E - greatest) if sinks else shares


def partial_width(width: int) -> int:
    return width + 4  # which keeps rows aligned


def merge_parts(row: Value, end: End, partial: Given, sinks: Given, heads: int, parts: int) -> None:
    starts, columns = (
        partial + (row.wide * parts + indices(parts)) * partial_width(end.width),
        indices(power_of_two(end.width)),
    )
    scores, shares = ((starts + end.width + field).load() for field in range(2))
    values = (starts[:, None] + columns[None, :]).load(columns[None, :] < end.width)
    kept = tl.exp2(scores - (greatest := scores.max()))
    total = (values * kept[:, None]).sum() / _with_sink((shares * kept).sum(), greatest, sinks, row % heads)
    end.put(total, row, columns, columns < end.width)
