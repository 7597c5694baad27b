"""Attention over the paged cache.

A query's history is cut into *spans* at fixed positions. Each span gives a partial result (its greatest score, the sum
of its shares, and its mix of values), and these are merged in order. So the bits depend on the position alone, whether
one thread does all of a query's spans or each span is an item of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ferrule import jit
from ferrule.backends.cpu.cache_page import Entries
from ferrule.backends.cpu.matmul.real import add_outer_product
from ferrule.formats.tensor_types import TensorType
from ferrule.graph.ops import PAGE_TOKENS, KeyValueCache, Store, entry_bytes
from ferrule.jit import Floats, Index, Longs, Pointer, Value, Variable, f32, i32, u8

SPAN = 4 * PAGE_TOKENS
TILE_QUERIES = 48  # the most in an item, unless a single row has more
MOST_GROUP_FLOATS = 1 << 18  # in the queries and results of one cache head, which have to fit a thread's scratch
_VECTORS = 4  # of sums that each query keeps in registers
_NO_SCORE = -3e38  # finite, so that the difference of two is not NaN
_PADDING = jit.WIDEST_VECTOR  # a partial result is stored in whole vectors of any target


@dataclass(frozen=True)
class Geometry:
    cache_heads: int
    group: int  # query heads for each of them
    key_width: int
    value_width: int
    type: TensorType
    window: int | None
    causal: bool
    store: Store

    @staticmethod
    def of(cache: KeyValueCache, heads: int) -> Geometry:
        sizes = cache.heads, heads // cache.heads, cache.key_width, cache.value_width
        return Geometry(*sizes, cache.type, cache.window, cache.causal, cache.store)

    @property
    def mix_floats(self) -> int:
        return jit.ceil_div(self.value_width, _PADDING) * _PADDING

    @property
    def head_bytes(self) -> int:
        """In a page."""
        return PAGE_TOKENS * sum(entry_bytes(self.type, width) for width in (self.key_width, self.value_width))

    @property
    def partial_floats(self) -> int:
        """A partial result is the mix, then the greatest score and the sum of shares."""
        return self.mix_floats + _PADDING


class Tile(NamedTuple):
    """Consecutive rows of one sequence, as the kernels find them in a table."""

    first_row: Value
    rows: Value
    position: Value
    pages: Value  # the address of the sequence's page addresses
    window_pages: Value  # likewise, as if it had them all from page 0
    end: Value  # the position after the run's last row


@dataclass(frozen=True)
class _Head:
    """One cache head of one tile."""

    shape: Geometry
    tile: Tile
    index: Value
    layer: Value  # where this layer starts in a page, in bytes

    @staticmethod
    def of(item: Value, tiles: Pointer, tile_count: Value, layer: Value, shape: Geometry) -> _Head:
        entry = tiles + item % tile_count * len(Tile._fields)
        return _Head(shape, Tile(*(entry[i] for i in range(len(Tile._fields)))), item // tile_count, layer)

    def keys(self, position: Value) -> Entries:
        """Those of the page that holds this position."""
        pages = self.tile.pages if self.shape.store is Store.PAGES else self.tile.window_pages
        page = Pointer.at(pages, jit.i64)[position // PAGE_TOKENS]
        start = Pointer.at(page + self.layer, u8) + self.index * self.shape.head_bytes
        return Entries(start, self.shape.type, self.shape.key_width, by_channel=True)

    def values(self, position: Value) -> Entries:
        return Entries(self.keys(position).end, self.shape.type, self.shape.value_width, by_channel=False)

    @property
    def queries(self) -> Value:
        return self.tile.rows * self.shape.group

    def place(self, query: Value) -> Value:
        """Of a query among all those of the batch [row, head]."""
        group = self.shape.group
        return ((self.tile.first_row + query // group) * self.shape.cache_heads + self.index) * group + query % group

    def _position(self, query: Value) -> Value:
        """Queries that only fill a register tile repeat the last one."""
        return self.tile.position + jit.minimum(query // self.shape.group, self.tile.rows - 1)

    def seen(self, query: Value) -> Value:
        """The position after the last that a query attends to."""
        if self.shape.causal:
            return self._position(query) + 1
        return (
            jit.minimum(self._position(query) + self.shape.window, self.tile.end)
            if self.shape.window
            else self.tile.end
        )

    def forgotten(self, query: Value) -> Value:
        """How many positions lie behind its window."""
        return jit.maximum(self._position(query) + 1 - self.shape.window, 0) if self.shape.window else jit.i64(0)

    @property
    def oldest_span(self) -> Value:
        return self.forgotten(jit.i64(0)) & -SPAN


@jit.kernel
def store(item: Value, tiles: Longs, tile_count: Value, layer: Value, k: Floats, v: Floats, *, shape: Geometry) -> None:
    """Items go tile by tile, so that threads do not both bring in the same new page."""
    head = _Head.of(item % shape.cache_heads * tile_count + item // shape.cache_heads, tiles, tile_count, layer, shape)
    with jit.loop(head.tile.rows) as row:
        position, source = head.tile.position + row, (head.tile.first_row + row) * shape.cache_heads + head.index
        head.keys(position).store(position % PAGE_TOKENS, k + source * shape.key_width)
        head.values(position).store(position % PAGE_TOKENS, v + source * shape.value_width)


def _multiply(
    factors: list[Pointer],
    load: Callable[[Index, Index], Value],
    first: Index,
    steps: Index,
    sums: list[list[Variable]],
) -> None:
    """sums[query] += factors[query][step] * the vectors that `load` gives from `first` on, for each step in order."""
    with jit.loop(steps) as step:
        vectors = (load(step, first + vector * jit.target().lanes) for vector in range(len(sums[0])))
        add_outer_product(vectors, [factor + step for factor in factors], sums)


def _zeros(queries: int, vectors: int) -> list[list[Variable]]:
    return [[Variable(f32(0, jit.target().lanes)) for _ in range(vectors)] for _ in range(queries)]


def _store_sums(sums: list[list[Variable]], rows: list[Pointer], start: Index) -> None:
    for row, row_sums in zip(rows, sums, strict=True):
        for vector, total in enumerate(row_sums):
            (row + start + vector * jit.target().lanes).store(total.value)


def _to_shares(scores: Pointer, skipped: Value, length: Value, sight: list[Value]) -> tuple[Value, Value]:
    """Replace scores by their shares, which are 0 outside the range `sight`. Returns the peak and the shares' sum."""
    lanes = jit.target().lanes
    greatest, total = Variable(f32(_NO_SCORE, lanes)), Variable(f32(0, lanes))

    def visible(start: Value) -> Value:
        places = i32(list(range(lanes))) + start.to(i32)
        return (places >= sight[0].to(i32)) & (places < sight[1].to(i32))

    with jit.loop(length, start=skipped, step=lanes) as start:
        greatest.value = jit.maximum(
            jit.select(visible(start), (scores + start).load(lanes), _NO_SCORE), greatest.value
        )
    peak = jit.fold(greatest.value, jit.maximum)
    with jit.loop(length, start=skipped, step=lanes) as start:
        shares = jit.select(visible(start), jit.exp((scores + start).load(lanes) - peak), 0)
        (scores + start).store(shares)
        total.value += shares
    return peak, jit.lane_sum(total.value)


def _span(head: _Head, queries: Pointer, first: Value, start: Value, partials: Pointer, tall: int) -> None:
    """Write the partial results of `tall` queries, from `first` on, over the span at `start`."""
    shape, lanes = head.shape, jit.target().lanes
    length = jit.minimum(head.seen(first + (tall - 1)) - start, SPAN)
    skipped = jit.maximum(head.forgotten(first) - start, 0) & -PAGE_TOKENS
    scores = jit.scratch(f32, tall * SPAN)
    score_rows = [scores + query * SPAN for query in range(tall)]
    with jit.loop(length, start=skipped, step=_VECTORS * lanes) as offset:
        sums, keys = _zeros(tall, _VECTORS), head.keys(start + offset)
        factors = [queries + (first + query) * shape.key_width for query in range(tall)]
        _multiply(
            factors, lambda channel, token: keys.load(token, channel), offset % PAGE_TOKENS, shape.key_width, sums
        )
        _store_sums(sums, score_rows, offset)
    with jit.loop(tall) as query:
        summary = partials + query * shape.partial_floats + shape.mix_floats
        sight = [edge(first + query) - start for edge in (head.forgotten, head.seen)]
        summary[0], summary[1] = _to_shares(scores + query * SPAN, skipped, length, sight)
    shared = jit.clamp(head.seen(first) - start, 0, SPAN)
    for channel, count in jit.vectors(shape.value_width, _VECTORS * lanes):
        sums = _zeros(tall, jit.ceil_div(count, lanes))
        with jit.loop(shared, start=skipped, step=PAGE_TOKENS) as offset:
            values, steps = head.values(start + offset), jit.minimum(shared - offset, PAGE_TOKENS)
            _multiply([row + offset for row in score_rows], values.load, channel, steps, sums)
        _store_sums(sums, [partials + query * shape.partial_floats for query in range(tall)], channel)
    # Each query goes on alone: a share of 0 would not keep out a later token's value if that is infinite.
    with jit.loop(tall, start=1) as query:
        with jit.loop(jit.minimum(head.seen(first + query) - start, SPAN), start=shared) as offset:
            values, token = head.values(start + offset), offset % PAGE_TOKENS
            for channel, _ in _channels(shape):
                mix, loaded = partials + query * shape.partial_floats + channel, values.load(token, channel)
                mix.store(jit.fma(loaded, scores[query * SPAN + offset], mix.load(lanes)))


def _channels(shape: Geometry) -> Iterator[tuple[Index, int]]:
    return jit.vectors(shape.value_width, jit.target().lanes)


def _clear(total: Pointer, head: _Head, query: Value, sinks: Pointer | None) -> None:
    shape = head.shape
    for channel, _ in _channels(shape):
        (total + channel).store(f32(0, jit.target().lanes))
    start = (sinks[head.index * shape.group + query % shape.group], 1) if sinks else (_NO_SCORE, 0)
    total[shape.mix_floats], total[shape.mix_floats + 1] = start


def _merge(total: Pointer, partial: Pointer, shape: Geometry) -> None:
    lanes, peak_at = jit.target().lanes, shape.mix_floats
    peak = jit.maximum(total[peak_at], partial[peak_at])
    old, new = jit.exp(total[peak_at] - peak), jit.exp(partial[peak_at] - peak)
    total[peak_at], total[peak_at + 1] = peak, jit.fma(partial[peak_at + 1], new, total[peak_at + 1] * old)
    for channel, _ in _channels(shape):
        (total + channel).store(jit.fma((partial + channel).load(lanes), new, (total + channel).load(lanes) * old))


def _finish(total: Pointer, out: Pointer, shape: Geometry) -> None:
    inverse = 1 / total[shape.mix_floats + 1]
    for channel, count in _channels(shape):
        (out + channel).store((total + channel).load(jit.target().lanes) * inverse, count)


def _scaled_queries(head: _Head, q: Pointer, scale: float, tall: int) -> Pointer:
    lanes, width = jit.target().lanes, head.shape.key_width
    queries = jit.scratch(f32, (max(TILE_QUERIES, head.shape.group) + tall) * width + lanes)
    with jit.loop(jit.ceil_div(head.queries, tall) * tall) as query:
        source = q + head.place(jit.minimum(query, head.queries - 1)) * width
        for start, count in jit.vectors(width, lanes):
            (queries + query * width + start).store((source + start).load(lanes, count) * scale)
    return queries


@jit.kernel
def attend(
    item: Value,
    tiles: Longs,
    tile_count: Value,
    layer: Value,
    q: Floats,
    y: Floats,
    sinks: Floats,
    *,
    shape: Geometry,
    has_sinks: bool,
    scale: float,
    tall: int,
) -> None:
    """An item is a cache head of a tile."""
    head, size = _Head.of(item, tiles, tile_count, layer, shape), shape.partial_floats
    queries = _scaled_queries(head, q, scale, tall)
    totals, partials = jit.scratch(f32, (max(TILE_QUERIES, shape.group) + tall) * size), jit.scratch(f32, tall * size)
    with jit.loop(head.queries) as query:
        _clear(totals + query * size, head, query, sinks if has_sinks else None)
    oldest, newest = head.oldest_span, head.seen(head.queries)
    with jit.loop(newest, start=oldest, step=SPAN) as start, jit.loop(head.queries, step=tall) as first:
        with jit.when((head.seen(first + (tall - 1)) > start) & (head.forgotten(first) < start + SPAN)):
            _span(head, queries, first, start, partials, tall)
            with jit.loop(jit.minimum(head.queries - first, tall)) as query, jit.when(head.seen(first + query) > start):
                _merge(totals + (first + query) * size, partials + query * size, shape)
    with jit.loop(head.queries) as query:
        _finish(totals + query * size, y + head.place(query) * shape.value_width, shape)


def spans_seen(cache: KeyValueCache) -> int:
    """The most that one query looks into."""
    return jit.ceil_div((cache.window or 1 << 40) - 1, SPAN) + 1


def partial_queries(shape: Geometry, tall: int) -> int:
    """How many partial results each item of `attend_span` writes."""
    return jit.ceil_div(shape.group, tall) * tall


@jit.kernel
def attend_span(
    item: Value,
    tiles: Longs,
    tile_count: Value,
    layer: Value,
    q: Floats,
    partials: Floats,
    spans: Value,
    *,
    shape: Geometry,
    scale: float,
    tall: int,
) -> None:
    """For tiles of one row, which would otherwise leave threads idle: an item is one span of a cache head of a tile."""
    head = _Head.of(item // spans, tiles, tile_count, layer, shape)
    start = head.oldest_span + item % spans * SPAN
    with jit.when(head.tile.position >= start):
        queries = _scaled_queries(head, q, scale, tall)
        with jit.loop(shape.group, step=tall) as first:
            out = partials + (item * partial_queries(shape, tall) + first) * shape.partial_floats
            _span(head, queries, first, start, out, tall)


@jit.kernel
def merge_spans(
    item: Value,
    tiles: Longs,
    tile_count: Value,
    partials: Floats,
    y: Floats,
    spans: Value,
    sinks: Floats,
    *,
    shape: Geometry,
    has_sinks: bool,
    tall: int,
) -> None:
    head, total = _Head.of(item, tiles, tile_count, jit.i64(0), shape), jit.scratch(f32, shape.partial_floats)
    with jit.loop(shape.group) as query:
        _clear(total, head, query, sinks if has_sinks else None)
        with jit.loop((head.tile.position - head.oldest_span) // SPAN + 1) as span:
            index = (item * spans + span) * partial_queries(shape, tall) + query
            _merge(total, partials + index * shape.partial_floats, shape)
        _finish(total, y + head.place(query) * shape.value_width, shape)
