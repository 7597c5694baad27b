"""The tables through which a kernel learns about the batch. Entries past the batch's own are zeros, and do nothing."""

from __future__ import annotations

from typing import NamedTuple

from ferrule.backends.cuda.language import Index, Value, ceil_div, f16, f32, i8, i32, i64, tl
from ferrule.graph.tables import SpanRecord

ADDRESS_UNIT = 16  # addresses and places in a piece of state count in these, and are aligned to them


def state_at(piece: Value, place: Index, dtype: Value = f32) -> Value:
    """As an offset from null, because an integer's alignment is forgotten when it becomes a pointer."""
    null = tl.multiple_of(tl.full((), 0, i64).pointer(dtype), ADDRESS_UNIT)
    return null + (piece + place) * (ADDRESS_UNIT // {f32: 4, f16: 2, i8: 1}[dtype])


class Tile(NamedTuple):
    """Rows of one run that attend together."""

    first_row: Value
    rows: Value
    position: Value  # of the first
    pages: Value  # where the sequence's page 0 would be in the table of pages
    end: Value  # of the run

    @staticmethod
    def of(table: Value, index: Value) -> Tile:
        return Tile(*((table + index * len(Tile._fields) + field).load() for field in range(len(Tile._fields))))


class Span(SpanRecord[Value]):
    """There is a table by run, and one by row."""

    @staticmethod
    def of(table: Value, index: Value) -> Span:
        loaded = {name: (table + index * len(Span._fields) + at).load() for at, name in enumerate(Span._fields)}
        return Span(**{name: x.to(i32) if name.endswith(("row", "rows")) else x for name, x in loaded.items()})

    def real_steps(self, steps: int, surplus: int) -> Value:
        share = ceil_div(self.length_numerator * steps, tl.maximum(self.length_denominator, 1)).to(i32)
        return tl.minimum(tl.maximum(share + surplus, 0), self.rows * steps)
