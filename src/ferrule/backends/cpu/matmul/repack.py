"""From a file's rows to panels. No bit is lost or added."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from ferrule import jit
from ferrule.backends.cpu.matmul.layout import panel_block_bytes, panel_rows
from ferrule.formats.panels import Slot, block_layout
from ferrule.formats.reals import REAL_TYPES
from ferrule.formats.tensor_types import TensorType
from ferrule.formats.terms import ZERO_BIT
from ferrule.jit import Bytes, DType, Longs, Pointer, Value, u8, u32


def lane_rows(source: Pointer, first: Value, count: Value, row_bytes: Value | int) -> list[Pointer]:
    """A row for each lane. The last is repeated to fill the last panel."""
    return [source + jit.minimum(first + lane, count - 1) * row_bytes for lane in range(jit.target().lanes)]


@jit.kernel
def repack_reals(item: Value, source: Bytes, panels: Longs, count: Value, *, kind: TensorType, depth: int) -> None:
    lanes, element = jit.target().lanes, REAL_TYPES[kind]
    height = panel_rows(kind, lanes)
    with jit.loop(height, step=lanes) as part:
        rows = lane_rows(source, item * height + part, count, depth * element.size)
        out = Pointer.at(panels[item], element) + part
        for start, used in jit.vectors(depth, lanes):
            columns = jit.transpose([(row.cast(element) + start).load(lanes, used) for row in rows])
            for i in range(used):
                (out + (start + i) * height).store(columns[i])


@jit.kernel
def repack_blocks(item: Value, source: Bytes, panels: Longs, count: Value, blocks: Value, *, kind: TensorType) -> None:
    lanes, size = jit.target().lanes, kind.block_bytes
    rows = lane_rows(source, item * lanes, count, blocks * size)
    with jit.loop(blocks) as block:
        out = Pointer.at(panels[item], u8) + block * panel_block_bytes(kind, lanes)
        repack_block(kind, [row + block * size for row in rows], out)


def repack_block(kind: TensorType, blocks: list[Pointer], out: Pointer) -> None:
    """Make one block of a panel, from a stored block for each lane."""
    lanes, size = jit.target().lanes, kind.block_bytes

    @cache
    def columns(start: int, words: int) -> list[Value]:
        return jit.transpose([(block + start).cast(u32).load(words) for block in blocks])

    def word_at(byte: int) -> Value:
        """Of each row. Words are fetched several at a time, never from beyond the block."""
        room = (size - byte % 4) // 4
        words = min(lanes, 1 << room.bit_length() - 1)
        first = min(byte // 4 // words * words, room - words)
        return columns(byte % 4 + 4 * first, words)[byte // 4 - first]

    for slot in block_layout(kind).slots:
        element = DType("u", len(slot.sources))
        (out + slot.offset * lanes).cast(element).store(_assemble(slot, size, word_at).to(element))


def _assemble(slot: Slot, block_bytes: int, word_at: Callable[[int], Value]) -> Value:
    """Bits that come from one word, and move the same distance, move together."""
    phase, masks = int(slot.sources[0]) // 8 % 4, defaultdict[tuple[int, int], int](int)
    for bit, source in enumerate(slot.sources.tolist()):
        if source != ZERO_BIT:
            byte = min(max(source // 8 - (source // 8 - phase) % 4, 0), block_bytes - 4)
            masks[byte, bit - (source - 8 * byte)] |= 1 << bit
    result = u32(0)
    for (byte, distance), mask in masks.items():
        result |= (word_at(byte) << distance if distance >= 0 else word_at(byte) >> -distance) & mask
    return result
