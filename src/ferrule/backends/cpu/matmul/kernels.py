"""The kernels that read panels."""

from ferrule import jit
from ferrule.backends.cpu.elementwise import Elementwise, finish
from ferrule.backends.cpu.matmul.layout import panel_rows
from ferrule.backends.cpu.matmul.method import Job, Method
from ferrule.backends.cpu.matmul.real import decode_block
from ferrule.formats.tensor_types import TensorType
from ferrule.jit import Bytes, Floats, Ints, Longs, Pointer, Rest, Value, f32, i64, u8

MOST_BAND_ROWS = 576  # a multiple of the height of every tile
_ROWS_AHEAD = 6


@jit.kernel
def matmul(
    item: Value,
    panels: Longs,
    x: Bytes,
    y: Floats,
    rows: Value,
    width: Value,
    depth: Value,
    band_rows: Value,
    item_columns: Value,
    channels: Value,
    operands: Rest,
    *,
    method: Method,
    then: Elementwise | None,
) -> None:
    """An item is a band of rows of the result, and some of its columns. `then` is applied before they are stored."""
    lanes, items_a_band = method.target.lanes, jit.ceil_div(width, item_columns)
    first_row, first_column = item // items_a_band * band_rows, item % items_a_band * item_columns
    count, sums = jit.minimum(rows - first_row, band_rows), jit.scratch(f32, MOST_BAND_ROWS * method.columns)
    with jit.loop(jit.minimum(first_column + item_columns, width), start=first_column, step=method.columns) as start:
        columns = jit.minimum(method.columns, width - start)
        with jit.loop(jit.ceil_div(count, method.tall) * (method.tall * method.columns), step=lanes) as index:
            (sums + index).store(f32(0, lanes))
        first_panel = panels + start // panel_rows(method.kind, lanes)
        method.multiply(Job(first_panel, x, first_row, count, columns, depth, sums, channels))
        with jit.loop(count) as row, jit.loop(columns, step=lanes) as offset:
            value, column = (sums + row * method.columns + offset).load(lanes), start + offset
            if method.tall > 1:  # rows lie too far apart for the processor to see them coming
                for array in (y, *(then.row_inputs(operands) if then else ())):
                    (array + (first_row + jit.minimum(row + _ROWS_AHEAD, count - 1)) * width + column).prefetch(level=2)
            finish(then, operands, y, first_row + row, width, column, width - column, value)


@jit.kernel
def gather(item: Value, panels: Longs, ids: Ints, y: Floats, depth: Value, *, kind: TensorType) -> None:
    """An item is a row of the result, decoded from the panels, so that a tied table is held only once."""
    height, size, wanted = panel_rows(kind, jit.target().lanes), kind.block_size, ids[item].to(i64)
    decoded = jit.scratch(f32, size * height)
    with jit.loop(depth // size) as block:
        decode_block(kind, Pointer.at(panels[wanted // height], u8), block, decoded, height)
        with jit.loop(size) as column:
            y[item * depth + block * size + column] = decoded[column * height + wanted % height]
