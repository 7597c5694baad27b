"""The arithmetic of `rounding` on AMX tiles, for many rows.

Panels are unpacked two at a time, a slab of their depth, and all rows are swept past them. Tiles make the integer sums
and vectors apply the float scales: while the tiles work on one unit, the vectors finish an earlier one from memory.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ferrule import jit
from ferrule.backends.cpu.matmul.integer import IntegerMethod, PackedGroup
from ferrule.backends.cpu.matmul.method import Job, NextPanels
from ferrule.backends.cpu.matmul.rounding import RoundedLayout, RoundedRow
from ferrule.jit import CACHE_LINE, Index, Pointer, Value, Variable, f32, i16, i32, i64, tiles, u16

TILE_ROWS = _LANES = 16
_TILE_WORDS = TILE_ROWS * _LANES
_SLAB_GROUPS = 24  # of two panels, unpacked, which stay in the first-level cache


@dataclass(frozen=True)
class _Tiled(IntegerMethod):
    @property
    def rounded(self) -> RoundedLayout:
        return replace(super().rounded, start_factor=0, whole_rows=True)  # tiles multiply signed codes

    def activation_bytes(self, depth: int) -> int:
        return min(depth, 2048)  # all of a job's panels take their turn at one slab before the next

    @property
    def factor_words(self) -> int:
        return _LANES * (1 + self.scheme.has_offset * self.scheme.sub_blocks)

    def store_factors(self, group: PackedGroup, factors: Pointer) -> None:
        factors.store(group.scale())
        for sub_block in range(self.scheme.has_offset * self.scheme.sub_blocks):
            (factors + (1 + sub_block) * _LANES).store(group.offset(sub_block))

    def load_factors(self, factors: Pointer) -> list[Value]:
        return [(factors + start).load(_LANES) for start in range(0, self.factor_words, _LANES)]

    def add_whole(self, total: Value, whole: Value, factors: list[Value], row: RoundedRow) -> Value:
        total = jit.fma(whole.to(f32), factors[0] * row.scale[0], total)
        for sub_block, offset in enumerate(factors[1:]):
            total = jit.fma(offset, row.total(sub_block)[0], total)
        return total


@dataclass(frozen=True)
class LongGroupTiles(_Tiled):
    """Groups of 256. Code times sub-scale is split into a low and a high byte, so a whole group sums in the tiles.

    A unit is one tile of rows, two panels and one group.
    """

    def multiply(self, job: Job) -> None:
        size, plane_words = self.scheme.group, self.scheme.group // 4 * _LANES
        planes = jit.scratch(i32, 4 * plane_words)  # [panel, plane, quad]
        factors, wholes = jit.scratch(f32, 2 * self.factor_words), jit.scratch(i32, 4 * _TILE_WORDS)
        groups, units = job.depth // size, jit.ceil_div(job.rows, TILE_ROWS)
        panels = jit.ceil_div(job.columns, _LANES)
        ahead = NextPanels(self, job, steps=groups * units * jit.ceil_div(panels, 2))

        def record(unit: Index) -> Pointer:
            return self.rounded.record(job.x, job.first_row // TILE_ROWS + unit, group, job.depth)

        def finish(unit: Value) -> Iterator[None]:
            """Pauses 16 times."""
            for side in (0, 1):
                loaded, own = self.load_factors(factors + side * self.factor_words), record(unit)
                for row in range(TILE_ROWS):
                    low, high = ((wholes + (2 * side + i) * _TILE_WORDS + row * _LANES).load(_LANES) for i in (0, 1))
                    place = self.sums_at(job, unit * TILE_ROWS, pair) + (row * self.columns + side * _LANES)
                    rounded = RoundedRow(self.rounded, own, row)
                    place.store(self.add_whole(place.load(_LANES), low + (high << 8), loaded, rounded))
                    if row % 2:
                        yield

        def work(unit: Value, meanwhile: Iterator[None]) -> None:
            rows, coming, sums = record(unit), record(unit + 1), self.sums_at(job, unit * TILE_ROWS, pair)
            lines = [coming + line for line in range(0, self.rounded.record_bytes, CACHE_LINE)]
            lines += [sums + (row * self.columns + side * _LANES) for row in range(TILE_ROWS) for side in (0, 1)]
            for step, tile in itertools.product(range(4), range(4)):
                if step == 0:
                    tiles.clear(tile)
                if tile == 0:
                    tiles.load(4 + step % 2, rows + 64 * step, size)
                tiles.load(6 + tile % 2, planes + (tile * plane_words + step * _TILE_WORDS), 64)
                tiles.multiply(tile, 4 + step % 2, 6 + tile % 2, unsigned_quads=tile % 2 == 0)
                next(meanwhile, None)
                for line in lines[4 * step + tile :: 16]:
                    line.prefetch()
            for tile in range(4):
                tiles.store(tile, wholes + tile * _TILE_WORDS, 64)
            ahead.step()

        with tiles.configured([(TILE_ROWS, 64)] * 8), jit.loop(groups) as group, jit.loop(panels, step=2) as pair:
            with jit.loop(2) as side:
                (packed,) = self.packed_groups(job.panel(pair + side) + group * self.block_bytes)
                self.store_factors(packed, factors + side * self.factor_words)
                self._store_planes(packed, planes + side * (2 * plane_words), plane_words)
            work(i64(0), iter(()))
            with jit.loop(units, start=1) as unit:
                work(unit, finish(unit - 1))
            for _ in finish(units - 1):
                pass

    def _store_planes(self, group: PackedGroup, out: Pointer, plane_words: int) -> None:
        quads = self.scheme.sub_block // 4
        for sub_block in range(self.scheme.sub_blocks):
            subscale = group.subscale(sub_block).view(i16).shuffle([half & ~1 for half in range(2 * _LANES)])
            for quad in range(quads):
                pairs = group.centred_codes(sub_block, quad).view(i16)
                even, odd = ((codes * subscale).view(u16) for codes in (pairs << 8 >> 8, pairs >> 8))
                place = out + (sub_block * quads + quad) * _LANES
                place.store((even & 0xFF | odd << 8).view(i32))
                (place + plane_words).store((even >> 8 | odd & 0xFF00).view(i32))


@dataclass(frozen=True)
class ShortGroupTiles(_Tiled):
    """Groups of 16 or 32, each with a float scale. A unit is one tile of rows, one panel and one group."""

    def multiply(self, job: Job) -> None:
        size, record_bytes = self.scheme.group, self.rounded.record_bytes
        group_words, groups_a_block = size // 4 * _LANES + self.factor_words, self.kind.block_size // size
        most_blocks = _SLAB_GROUPS // groups_a_block
        slab = jit.scratch(i32, 2 * most_blocks * groups_a_block * group_words)
        wholes = jit.scratch(i32, 2 * _TILE_WORDS)
        blocks, row_tiles = job.depth // self.kind.block_size, jit.ceil_div(job.rows, TILE_ROWS)
        slabs, panels = jit.ceil_div(blocks, most_blocks), jit.ceil_div(job.columns, _LANES)
        slab_blocks = jit.ceil_div(blocks, slabs)
        ahead = NextPanels(self, job, steps=slabs * row_tiles * panels)

        def unpacked(side: Value, group: Index) -> Pointer:
            return slab + (side * (most_blocks * groups_a_block) + group) * group_words

        def start(group: Index, tile: int) -> None:
            safe = jit.minimum(groups - 1, group)  # the pipeline runs a little past the end
            tiles.clear(tile)
            tiles.load(4 + tile, records + safe * record_bytes, size)
            tiles.load(6 + tile, unpacked(side, safe), 64)
            tiles.multiply(tile, 4 + tile, 6 + tile)

        def finish(group: Value, tile: int) -> None:
            factors = self.load_factors((unpacked(side, group) + size // 4 * _LANES).cast(f32))
            for row, total in enumerate(sums):
                whole = (wholes + tile * _TILE_WORDS + row * _LANES).load(_LANES)
                own = RoundedRow(self.rounded, records + group * record_bytes, row)
                total.value = self.add_whole(total.value, whole, factors, own)
            share = jit.ceil_div(record_bytes, 2 * CACHE_LINE) * CACHE_LINE
            for line in range(0, share, CACHE_LINE):
                (coming + group * record_bytes + side * share + line).prefetch()

        shapes = [(TILE_ROWS, 64)] * 4 + [(TILE_ROWS, size)] * 2 + [(size // 4, 64)] * 2
        with tiles.configured(shapes), jit.loop(blocks, step=slab_blocks) as first, jit.loop(panels, step=2) as pair:
            count = jit.minimum(blocks - first, slab_blocks)
            groups = count * groups_a_block
            with jit.loop(2) as side, jit.loop(count) as block:
                for index, packed in enumerate(
                    self.packed_groups(job.panel(pair + side) + (first + block) * self.block_bytes)
                ):
                    out = unpacked(side, block * groups_a_block + index)
                    for quad in range(size // 4):
                        (out + quad * _LANES).store(packed.centred_codes(0, quad))
                    self.store_factors(packed, (out + size // 4 * _LANES).cast(f32))
            with jit.loop(row_tiles) as row_tile, jit.loop(2) as side:
                records, coming = (
                    self.rounded.record(
                        job.x, job.first_row // TILE_ROWS + row_tile + i, first * groups_a_block, job.depth
                    )
                    for i in (0, 1)
                )
                start(0, 0)
                start(1, 1)
                places = [self.sums_at(job, row_tile * TILE_ROWS + row, pair + side) for row in range(TILE_ROWS)]
                sums = [Variable(place.load(_LANES)) for place in places]
                tiles.store(0, wholes, 64)
                with jit.loop(groups - 1, step=2) as even:
                    for tile in (0, 1):
                        start(even + (2 + tile), tile)
                        finish(even + tile, tile)
                        tiles.store(1 - tile, wholes + (1 - tile) * _TILE_WORDS, 64)
                with jit.when((groups % 2).equals(1)):
                    finish(groups - 1, 0)
                for place, total in zip(places, sums, strict=True):
                    place.store(total.value)
                ahead.step()
