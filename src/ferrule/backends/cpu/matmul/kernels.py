"""The kernel that multiplies a matrix."""

from collections.abc import Callable
from dataclasses import dataclass

from ferrule import jit
from ferrule.backends.cpu.elementwise import Elementwise, finish
from ferrule.backends.cpu.matmul.layout import panel_rows
from ferrule.backends.cpu.matmul.method import Job, Method
from ferrule.jit import Bytes, Floats, Longs, Pointer, Rest, Value, f32

MOST_BAND_ROWS = 576  # a multiple of the height of every tile
_ROWS_AHEAD = 6


@dataclass(frozen=True)
class Band:
    """Some rows of activations, and the matrix that they are multiplied by."""

    panels: Pointer
    x: Pointer
    first_row: Value
    rows: Value
    width: Value
    depth: Value
    channels: Value
    destination: Callable[[Value], Value]  # one of its rows -> that row of the result

    def multiply(
        self,
        method: Method,
        first_column: Value,
        item_columns: Value,
        y: Pointer,
        then: Elementwise | None,
        operands: Pointer,
    ) -> None:
        """Some columns of the result. `then` is applied before they are stored."""
        lanes, width, sums = method.target.lanes, self.width, jit.scratch(f32, MOST_BAND_ROWS * method.columns)
        with jit.loop(
            jit.minimum(first_column + item_columns, width), start=first_column, step=method.columns
        ) as start:
            columns = jit.minimum(method.columns, width - start)
            with jit.loop(jit.ceil_div(self.rows, method.tall) * (method.tall * method.columns), step=lanes) as index:
                (sums + index).store(f32(0, lanes))
            panels = self.panels + start // panel_rows(method.kind, lanes)
            method.multiply(Job(panels, self.x, self.first_row, self.rows, columns, self.depth, sums, self.channels))
            with jit.loop(self.rows) as row, jit.loop(columns, step=lanes) as offset:
                value, column = (sums + row * method.columns + offset).load(lanes), start + offset
                if method.tall > 1:  # rows lie too far apart for the processor to see them coming
                    coming = self.destination(jit.minimum(row + _ROWS_AHEAD, self.rows - 1))
                    for array in (y, *(then.row_inputs(operands) if then else ())):
                        (array + coming * width + column).prefetch(level=2)
                finish(then, operands, y, self.destination(row), width, column, width - column, value)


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
    """An item is a band of rows of the result, and some of its columns."""
    items_a_band = jit.ceil_div(width, item_columns)
    first_row = item // items_a_band * band_rows
    band = Band(
        panels, x, first_row, jit.minimum(rows - first_row, band_rows), width, depth, channels, first_row.__add__
    )
    band.multiply(method, item % items_a_band * item_columns, item_columns, y, then, operands)
