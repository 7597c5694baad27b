"""Rows of a table, as floats. An item is a row of the result."""

from ferrule import jit
from ferrule.backends.cpu.matmul.layout import panel_block_bytes, panel_rows
from ferrule.backends.cpu.matmul.real import decoded_block, store_columns
from ferrule.backends.cpu.matmul.repack import lane_rows, repack_block
from ferrule.formats.reals import load_reals
from ferrule.formats.tensor_types import TensorType
from ferrule.jit import Bytes, Floats, Ints, Longs, Pointer, Value, f32, i64, u8


@jit.kernel
def from_panels(item: Value, panels: Longs, ids: Ints, y: Floats, depth: Value, *, kind: TensorType) -> None:
    """For a table that is multiplied too, so that it is held only once."""
    height, size, wanted = panel_rows(kind, jit.target().lanes), kind.block_size, ids[item].to(i64)
    decoded = jit.scratch(f32, size * height)
    with jit.loop(depth // size) as block:
        start = Pointer.at(panels[wanted // height], u8) + block * panel_block_bytes(kind, jit.target().lanes)
        store_columns(decoded_block(kind, start), decoded, height)
        with jit.loop(size) as column:
            y[item * depth + block * size + column] = decoded[column * height + wanted % height]


@jit.kernel
def from_rows(item: Value, table: Bytes, ids: Ints, y: Floats, depth: Value, *, kind: TensorType) -> None:
    """For a table as its file has it. The blocks of a row take the lanes of a small panel."""
    lanes, size, blocks = jit.target().lanes, kind.block_size, depth // kind.block_size
    row, out = table + ids[item].to(i64) * (blocks * kind.block_bytes), y + item * depth
    with jit.loop(blocks, step=lanes) as first:
        if not kind.quantized:
            (out + first).store(load_reals(row, kind, first, depth - first), depth - first)
            return
        panel, decoded = jit.scratch(u8, panel_block_bytes(kind, lanes)), jit.scratch(f32, size * lanes)
        repack_block(kind, lane_rows(row, first, blocks, kind.block_bytes), panel)
        store_columns(decoded_block(kind, panel), decoded, lanes)
        with jit.loop(jit.minimum(blocks - first, lanes)) as lane, jit.loop(size) as column:
            out[(first + lane) * size + column] = decoded[column * lanes + lane]
