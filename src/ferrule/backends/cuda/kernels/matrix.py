"""A matrix on the card, read a tile at a time. Block formats lie in panels, and plain floats as in their file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ferrule.backends.cuda.kernels.ends import End, Given
from ferrule.backends.cuda.kernels.unpack import PANEL_ROWS, PanelBlock
from ferrule.backends.cuda.language import (
    Value,
    below,
    ceil_div,
    f16,
    f32,
    i32,
    indices,
    interleaved,
    tl,
    u16,
    u32,
)
from ferrule.backends.cuda.primitives import fence, multiply_add_halves, pick_bytes, subtract_halves
from ferrule.formats.panels import block_layout
from ferrule.formats.reals import BF16, F8_E4M3, F16
from ferrule.formats.tensor_types import TensorType

TILE_COLUMNS = 32
_HALF_1024 = 0x6400  # from here on, a half's lowest bits count whole numbers


class Columns(NamedTuple):
    first: Value
    all: Value  # in a tile of floats, these are the next TILE_COLUMNS


class Matrix(NamedTuple):
    data: Given
    table: Given  # see `unpack.table_of`
    kind: TensorType
    outputs: int  # of one expert, if it has several
    depth: int

    @property
    def expert_rows(self) -> int:
        return ceil_div(self.outputs, PANEL_ROWS) * PANEL_ROWS if self.kind.quantized else self.outputs

    @property
    def unit(self) -> int:
        """How many columns are read at once."""
        return max(math.gcd(self.depth, 128), self.kind.block_size) if self.kind.quantized else 64

    @property
    def units(self) -> int:
        return ceil_div(self.depth, self.unit)

    def blocks(self, rows: Value, unit: Value, *, direct: bool = False) -> list[tuple[int, PanelBlock]]:
        """Those of one unit, each with its first column there."""
        size, each = PANEL_ROWS * block_layout(self.kind).size, self.kind.block_size
        start = self.data + (rows >> 5).wide * (self.depth // each * size) + unit * (self.unit // each * size)
        blocks = [
            (first, PanelBlock(self.kind, start, first // each * size, rows & PANEL_ROWS - 1, self.table, direct))
            for first in range(0, self.unit, each)
        ]
        fence()
        return blocks

    def reals(self, rows: Value, columns: Value, mask: Value | None, *, half: bool = False) -> Value:
        """[row, column], of a type that is not quantized."""
        stored = (self.data + rows.wide[:, None] * self.depth + columns[None, :]).load(mask)
        if self.kind is BF16:
            stored = (stored.to(u32) << 16).view(f32)
        elif self.kind is F8_E4M3:  # in a half's places it is 256 times too small, and its NaN is a number
            bits = stored.to(u16)
            stored = tl.where((bits & 127).equals(127), 0x7E00, (bits & 127) << 7 | (bits & 128) << 8).view(f16) * 256.0
        return stored if half and self.kind is F16 else stored.to(f16 if half else f32)

    def stride(self, *, half: bool) -> int:
        """The columns that one call of `tiles` covers."""
        return 2 * self.unit if half and self.kind.quantized else self.unit

    def columns(self, index: Value, *, half: bool) -> list[Columns]:
        """Of each tile in one stride."""
        start, width = index * self.stride(half=half), 2 * TILE_COLUMNS if half else TILE_COLUMNS
        within = indices(width)
        if half and self.kind.quantized:  # from two units
            within, width = within // TILE_COLUMNS * self.unit + within % TILE_COLUMNS, TILE_COLUMNS
        return [Columns(start + first, start + first + within) for first in range(0, self.unit, width)]

    def tiles(self, rows: Value, count: int, index: Value, *, half: bool) -> Iterator[Value]:
        """One stride of these rows, as [row, column]. Columns past the last hold finite numbers."""
        if not self.kind.quantized:
            every = (each.all for each in self.columns(index, half=half))
            return (self.reals(rows, each, below(each[None, :], self.depth, self.unit), half=half) for each in every)
        if half:  # two threads share a row, since only then does Triton store their halves eight at a time
            rows, index = rows[:, None], tl.minimum(2 * index + indices(2), self.units - 1)[None, :]
        quads = [(block, first) for _, block in self.blocks(rows, index) for first in range(0, self.kind.block_size, 4)]
        (unpack, width), step = (_halves, 2 * TILE_COLUMNS) if half else (_floats, TILE_COLUMNS), TILE_COLUMNS // 4
        return (tl.reshape(unpack(quads[at : at + step]), (count, width)) for at in range(0, len(quads), step))

    def floats(self, rows: Value, count: int, unit: Value) -> Iterator[tuple[Value, Value]]:
        """The tiles of one unit, each with its columns as [1, column]."""
        columns = (each.all[None, :] for each in self.columns(unit, half=False))
        return zip(columns, self.tiles(rows, count, unit, half=False), strict=True)


def _codes(quads: list[tuple[PanelBlock, int]]) -> tuple[Value, int]:
    codes = [block.codes(first) for block, first in quads]
    return interleaved([each.word for each in codes]), codes[0].bias


def _terms(quads: list[tuple[PanelBlock, int]]) -> tuple[list[Value], list[Value]]:
    """Each quad's scale, and its offset if the format has any."""
    starts = [(block, first - first % block.run) for block, first in quads]
    return [block.scale(first) for block, first in starts], [x for block, first in starts if (x := block.offset(first))]


def _floats(quads: list[tuple[PanelBlock, int]]) -> Value:
    (words, bias), (scales, offsets) = _codes(quads), _terms(quads)
    values = [((words >> shift & 255).view(i32) - bias).to(f32) * interleaved(scales) for shift in range(0, 32, 8)]
    return interleaved([value - interleaved(offsets) for value in values] if offsets else values)


def _halves(quads: list[tuple[PanelBlock, int]]) -> Value:
    """Two at a time, and with no conversion from integers, which is slow."""

    def twice(values: list[Value]) -> Value:
        return interleaved([each.to(f16).view(u16).to(u32) * 0x10001 for each in values])

    (words, bias), (scales, offsets), values = _codes(quads), _terms(quads), []
    for nibbles in (0x4140, 0x4342):
        codes = subtract_halves(pick_bytes(words, _HALF_1024 >> 8, nibbles), (_HALF_1024 + bias) * 0x10001)
        pair = multiply_add_halves(codes, twice(scales), twice([each * -1.0 for each in offsets]) if offsets else 0)
        values += [pair.to(u16).view(f16), (pair >> 16).to(u16).view(f16)]
    return interleaved(values)


def decode(item: Value, end: End, matrix: Matrix, ids: Given, count: Given, height: int) -> None:
    """So many rows: those of `ids`, or else the first."""
    places = item // matrix.units * height + indices(height)
    rows = tl.minimum(places, count - 1)
    rows = (ids + rows).load() if ids else rows
    for columns, tile in matrix.floats(rows, height, item % matrix.units):
        end.put(tile, places[:, None], columns, (places[:, None] < count) & (columns < matrix.depth))
