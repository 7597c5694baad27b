"""The steps of rotation and attention, and the tables that lead them to pages."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cuda.kernels import attention, rowwise
from ferrule.backends.cuda.kernels.attention import Entries, Sight
from ferrule.backends.cuda.kernels.ends import End
from ferrule.backends.cuda.kernels.rowwise import Heads
from ferrule.backends.cuda.kernels.tables import Tile
from ferrule.backends.cuda.language import ceil_div, power_of_two
from ferrule.backends.cuda.lowering.listing import Listing
from ferrule.backends.cuda.resident import Resident
from ferrule.backends.cuda.steps import Buffer, Number, Threads
from ferrule.formats.reals import F32
from ferrule.graph import ops
from ferrule.graph.batch import Batch
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import PAGE_TOKENS, Axis, KeyValueCache, Store, entry_bytes

TILE_BYTES = 32 << 10  # of an item's queries, and of a block of keys or of values
_MOST_PARTS = 32
_FURTHEST = 1 << 30


def turned(listing: Listing, node: Tensor, op: ops.Rope, x: Buffer) -> Heads:
    axis, pairs, rows = node.axis or Axis.ROWS, len(op.frequencies), listing.sizes.length(node.axis)

    def make() -> Buffer:
        frequencies = [op.frequencies, op.long_frequencies or op.frequencies]
        speeds = listing.resident.array(op, lambda: np.array(frequencies, np.float64) / math.tau)
        positions = listing.fed(("positions", axis), "i32", 2 * rows, lambda batch, _: _positions(batch, axis))
        turns, gains = Buffer("fp32", rows * 2 * pairs), (float(op.gain), float(op.growth), op.period)
        listing.in_strips(rowwise.turns, rows, End(turns, 2 * pairs), positions, speeds, gains)
        return turns

    return Heads(x, node.shape[0], node.shape[1], listing.once((op, axis), make), pairs, op.interleaved)


def _positions(batch: Batch, axis: Axis) -> NDArray[np.int32]:
    long = np.repeat([run.long for run in batch.runs], [run.length(axis) for run in batch.runs])
    return np.stack([batch.positions(axis), long], axis=1, dtype=np.int32)


def entries_of(resident: Resident, cache: KeyValueCache) -> list[Entries]:
    def entries(part: str, width: int) -> Entries:
        size = PAGE_TOKENS * cache.heads * entry_bytes(cache.type, width)
        return Entries(resident.place((cache, part), cache.store, size), cache.type, cache.heads, width)

    return [entries("keys", cache.key_width), entries("values", cache.value_width)]


def write(listing: Listing, cache: KeyValueCache, k: Heads, v: Heads) -> list[Buffer]:
    """Returns empty buffers, which only say that the entries are there."""
    resident, store, rows = listing.resident, cache.store, listing.sizes.rows
    places = listing.fed(("places", store), "i64", 2 * rows, lambda batch, _: _places(batch, resident, store))
    written = [Buffer("u8", 0), Buffer("u8", 0)]
    for x, entries, done in zip((k, v), entries_of(resident, cache), written, strict=True):
        items = ceil_div(rows * cache.heads, attention.entries_an_item(entries))
        listing.add(attention.write_cache, items, End(done), Number(rows), places, x, entries)
    return written


def _places(batch: Batch, resident: Resident, store: Store) -> NDArray[np.int64]:
    places = []
    for run in batch.runs:
        (first, numbers), position, end = run.pages_in(store), run.position, run.position + run.rows
        while position < end:
            page, token = divmod(position, PAGE_TOKENS)
            address, count = resident.address(store, numbers[page - first]), min(PAGE_TOKENS - token, end - position)
            places += [(address, each) for each in range(token, token + count)]
            position += count
    return np.array(places, np.int64)


def head_bytes(cache: KeyValueCache) -> int:
    """Of a query, a key or a value, as the tensor cores take it. Floats are split in two."""
    return power_of_two(max(cache.key_width, cache.value_width), 16) * (8 if cache.type is F32 else 2)


def attend(listing: Listing, node: Tensor, op: ops.Attention, y: Buffer, q: Heads, *given: Any) -> None:
    (written, *sinks), cache, axis, sizes = given, op.cache, node.axis or Axis.ROWS, listing.sizes
    if not (rows := sizes.length(axis)):
        return
    resident, store, group, fitting = (
        listing.resident,
        cache.store,
        q.heads // cache.heads,
        TILE_BYTES // head_bytes(cache),
    )
    queries = max(power_of_two(min(ceil_div(rows, sizes.runs) * group, fitting), 16, 128), power_of_two(group))
    window = cache.window if cache.window and cache.window < _FURTHEST else None
    sight, height = Sight(window, cache.causal, queries, power_of_two(fitting // 2, 16, PAGE_TOKENS)), queries // group
    count = min(rows, ceil_div(rows, height) + sizes.runs - 1)
    tiles = listing.fed(
        (axis, store, height), "i32", count * len(Tile._fields), lambda batch, _: _tiles(batch, axis, store, height)
    )
    pages = listing.fed(store, "i64", sizes.pages, lambda batch, _: _pages(batch, resident, store))
    # With few tiles, each history is cut into parts. How long they are follows from the positions.
    items, width, sink = count * cache.heads, cache.value_width, sinks[0] if sinks else None
    parts = power_of_two(2 * listing.chip.processors // items, high=_MOST_PARTS)
    stride = attention.partial_width(width)
    end = End(Buffer("fp32", rows * q.heads * parts * stride), stride) if parts > 1 else End(y, width)
    arguments = (
        tiles,
        pages,
        q,
        *entries_of(resident, cache),
        sink,
        Number(parts) if parts > 1 else None,
        op.scale,
        sight,
    )
    threads = Threads(8 if queries * head_bytes(cache) >= TILE_BYTES else 4, 3)
    listing.add(attention.attend, items * parts, end, *arguments, threads=threads, after=written)
    if parts > 1:
        listing.add(attention.merge_parts, rows * q.heads, End(y, width), end.y, sink, q.heads, parts)


def _pages(batch: Batch, resident: Resident, store: Store) -> NDArray[np.int64]:
    return np.array([resident.address(store, each) for run in batch.runs for each in run.pages_in(store)[1]], np.int64)


def _tiles(batch: Batch, axis: Axis, store: Store, height: int) -> NDArray[np.int32]:
    tiles, row, listed = list[tuple[int, ...]](), 0, 0
    for run in batch.runs:
        (first, numbers), end, rows = run.pages_in(store), run.position + run.rows, run.length(axis)
        tiles += [(row + i, min(rows - i, height), end - rows + i, listed - first, end) for i in range(0, rows, height)]
        row, listed = row + rows, listed + len(numbers)
    return np.array(tiles[::-1], np.int32)  # the longest histories start first
