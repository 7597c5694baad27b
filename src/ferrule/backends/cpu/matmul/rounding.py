"""Activations rounded to bytes, and the arithmetic that a quantized product does with them.

A row is cut into *groups* that share a float scale, like the weights, and groups into *sub-blocks*. For each group:

    whole  = sum over sub-blocks of subscale * (sum of (code - centre) * byte)         exact, in 32-bit integers
    total += float(whole) * (weight scale * activation scale)
    total += (weight scale * subscale * centre - offset * suboffset) * (activation scale * sum of bytes), by sub-block

Integer sums are the same in any order and the float steps go by position, so every kernel gives the same bits.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, reduce

from ferrule import jit
from ferrule.formats.description import BlockFormat
from ferrule.formats.tensor_types import TensorType
from ferrule.jit import LARGEST_BYTE, Bytes, Floats, Index, Pointer, Target, Value, f32, i8, i32, i64

MOST_BYTES_A_VALUE = 2  # no RoundedLayout takes more
_HALVES = [1, 1, 0, 0], [0, 0, 1, 1]  # of a quad


@dataclass(frozen=True)
class Scheme:
    group: int
    sub_block: int
    bias: int  # added to each code, for a target that multiplies unsigned bytes
    unsigned: bool
    centre: int  # lets a sub-block's sum fit 16 bits, in formats that can make up for it in their offset
    short_sums: bool  # whether it does
    in_halves: bool  # whether it is kept as two such sums: of the first two bytes of each quad, and of the last two
    subscaled: bool
    has_offset: bool

    @property
    def sub_blocks(self) -> int:
        return self.group // self.sub_block

    def layout(self, tall: int) -> RoundedLayout:
        start_factor = -(self.bias + self.centre)
        return RoundedLayout(self.group, self.sub_block, start_factor, self.in_halves, self.has_offset, tall)


@cache
def scheme_for(kind: TensorType, target: Target) -> Scheme:
    format = kind.storage
    assert isinstance(format, BlockFormat)
    weight = format.weight
    scaled, subscaled = format.run(weight.scale), bool(weight.subscale.leaves)
    group = scaled if scaled == 256 else min(scaled, 32)
    sub_block = min(format.run(weight.scale, weight.subscale, weight.suboffset), 32)
    lowest, highest = weight.code.range
    unsigned = target.wants_unsigned(highest - lowest)
    bias = -lowest if unsigned else 0

    def fits(centre: int) -> bool:
        terms = sub_block if target.has_byte_dot else sub_block // 2
        return target.has_short_pairs and max(highest - centre, centre - lowest) * LARGEST_BYTE * terms <= 32767

    middle, gains = (lowest + highest + 1) // 2, subscaled or not target.has_byte_dot
    centre = middle if weight.offset and gains and fits(middle) and not fits(0) else 0
    short = gains and fits(centre)
    in_halves = short and not target.has_byte_dot
    return Scheme(group, sub_block, bias, unsigned, centre, short, in_halves, subscaled, bool(weight.offset))


@dataclass(frozen=True)
class RoundedLayout:
    """[tile of `tall` rows, group] -> a record: bytes [sub-block, row, value], then some words [word, row]."""

    group: int
    sub_block: int
    start_factor: int  # a sub-block's dot product starts from this times the sum of its bytes
    in_halves: bool
    has_totals: bool
    tall: int
    whole_rows: bool = False  # bytes [row, value] instead, which tiles want and vectors read more slowly

    @property
    def starts(self) -> int:
        return self.group // self.sub_block if self.start_factor else 0

    @property
    def record_bytes(self) -> int:
        return self.tall * (self.group + 4 * (1 + self.starts + self.has_totals * self.group // self.sub_block))

    def record(self, base: Pointer, tile: Index, group: Index, depth: Value) -> Pointer:
        return base + (tile * (depth // self.group) + group) * self.record_bytes


@dataclass(frozen=True)
class RoundedRow:
    """One group of one row."""

    layout: RoundedLayout
    record: Pointer
    row: Index  # in its tile

    def values(self, sub_block: Index) -> Pointer:
        layout = self.layout
        if layout.whole_rows:
            return self.record + self.row * layout.group + sub_block * layout.sub_block
        return self.record + (sub_block * layout.tall + self.row) * layout.sub_block

    def _word(self, index: Index) -> Pointer:
        return (self.record + self.layout.tall * self.layout.group).cast(f32) + index * self.layout.tall + self.row

    @property
    def scale(self) -> Pointer:
        return self._word(0)

    def start(self, sub_block: Index) -> Pointer:
        return self._word(sub_block + 1).cast(i32)

    def total(self, sub_block: Index) -> Pointer:
        return self._word(sub_block + (1 + self.layout.starts))


def round_to_bytes(values: list[Value]) -> tuple[Value, list[Value]]:
    """One scale for all these vectors, and their codes as i32."""
    # Compared as integers, a NaN is the greatest of all, so it reaches the result through the scale.
    magnitudes = reduce(jit.maximum, (abs(value).view(i32) for value in values))
    greatest = jit.fold(magnitudes, jit.maximum).view(f32)
    inverse = jit.select(greatest > 1e-30, LARGEST_BYTE / greatest, 0)
    return greatest * (1 / LARGEST_BYTE), [jit.nearest_integer(value * inverse) for value in values]


@jit.kernel
def round_rows(
    item: Value, x: Floats, out: Bytes, rows: Value, depth: Value, *, layout: RoundedLayout, channels: int
) -> None:
    """An item is a tile. The last row is repeated to fill the last one.

    With `channels`, which must fill whole vectors, `x` is a convolution's table of addresses.
    """
    lanes = jit.target().lanes

    def load(index: Value) -> Value:
        place = Pointer.at(x.cast(i64)[index // channels], f32) + index % channels if channels else x + index
        return place.load(lanes)

    with jit.loop(depth // layout.group) as group, jit.loop(layout.tall) as row:
        first = jit.minimum(item * layout.tall + row, rows - 1) * depth + group * layout.group
        rounded = RoundedRow(layout, layout.record(out, item, group, depth), row)
        scale, codes = round_to_bytes([load(first + start) for start in range(0, layout.group, lanes)])
        rounded.scale[0] = scale
        for sub_block in range(layout.group // layout.sub_block):
            sums = i32(0)
            for start in range(0, layout.sub_block, lanes):
                own = codes[(sub_block * layout.sub_block + start) // lanes]
                (rounded.values(sub_block) + start).cast(i8).store(own.to(i8))
                sums += own
            if layout.starts and layout.in_halves:
                low, high = (jit.lane_sum(sums * i32(half * (lanes // 4))) * layout.start_factor for half in _HALVES)
                rounded.start(sub_block)[0] = low & 0xFFFF | high << 16
            elif layout.starts:
                rounded.start(sub_block)[0] = jit.lane_sum(sums) * layout.start_factor
            if layout.has_totals:
                rounded.total(sub_block)[0] = jit.lane_sum(sums).to(f32) * scale
