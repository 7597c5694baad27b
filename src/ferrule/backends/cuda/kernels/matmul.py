"""Products on the tensor cores. Weights are the left operand, because the right one may be as narrow as a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ferrule.backends.cuda.kernels.ends import End, Given
from ferrule.backends.cuda.kernels.matrix import Columns, Matrix
from ferrule.backends.cuda.language import (
    Index,
    Value,
    Variable,
    below,
    ceil_div,
    dot,
    i32,
    indices,
    loop,
    tl,
    zeros,
)

_SORTED_AT_ONCE = 1024
_PUT_AT_ONCE = 64  # rows. With more, a map's other operands would spill from the registers.
Reader = Callable[[Columns], Value]  # gives [column, row] of x


class Tiling(NamedTuple):
    outputs: int
    rows: int
    half: bool
    parts: int = 1  # into which the columns are cut, where the tiles alone would leave the card idle


class Activations(NamedTuple):
    values: Given
    scales: Given = None  # if they are `Halves`

    def reader(self, rows: Value, matrix: Matrix) -> Reader:
        def read(columns: Columns) -> Value:
            starts, places = self.values + rows.wide[None, :] * matrix.depth, columns.all[:, None]
            return (starts + places).load(below(places, matrix.depth, matrix.stride(half=self.scales is not None)))

        return read

    def scaled(self, total: Value, rows: Value) -> Value:
        return total * (self.scales + rows).load()[None, :] if self.scales else total


def product(
    matrix: Matrix, outputs: Value, read: Reader, tiling: Tiling, first_row: Index = 0, part: Index = 0
) -> Value:
    """[output, row]"""
    total, strides = (
        Variable(zeros(tiling.outputs, tiling.rows)),
        ceil_div(matrix.depth, matrix.stride(half=tiling.half)),
    )
    rows, share = first_row + tl.minimum(outputs, matrix.outputs - 1), ceil_div(strides, tiling.parts)
    with loop(tl.minimum((part + 1) * share, strides) if tiling.parts > 1 else strides, start=part * share) as index:
        tiles = matrix.tiles(rows, tiling.outputs, index, half=tiling.half)
        columns = matrix.columns(index, half=tiling.half)
        # For a few rows, all of x is asked for with the weights, so that there is only one wait.
        given = [read(each) for each in columns] if tiling.half and tiling.rows <= 32 else map(read, columns)
        for x, weights in zip(given, tiles, strict=True):
            total.value = dot(weights, x, total.value, half=tiling.half)
    return total.value


def put_tile(end: End, total: Value, rows: Value, outputs: Value, wanted: Value) -> None:
    end.put(total, rows[None, :], outputs[:, None], wanted[None, :] & (outputs[:, None] < end.width))


def matmul(item: Value, end: End, matrix: Matrix, x: Activations, count: Given, tiling: Tiling) -> None:
    """Neighbouring items share their weights. With several parts, the result is [part, row, output]."""
    bands, strips = ceil_div(count, tiling.rows), ceil_div(matrix.outputs, tiling.outputs)
    first, outputs = item % bands * tiling.rows, item // bands % strips * tiling.outputs + indices(tiling.outputs)
    part = item // bands // strips if tiling.parts > 1 else 0
    read = x.reader(tl.minimum(first + indices(tiling.rows), count - 1), matrix)
    pieces, height = [product(matrix, outputs, read, tiling, part=part)], tiling.rows
    while height > _PUT_AT_ONCE:
        height //= 2
        halves = (tl.split(tl.permute(tl.reshape(each, (tiling.outputs, 2, height)), (0, 2, 1))) for each in pieces)
        pieces = [both[index] for both in halves for index in range(2)]
    for index, total in enumerate(pieces):
        places = first + index * height + indices(height)
        put_tile(end, x.scaled(total, tl.minimum(places, count - 1)), places + part * count, outputs, places < count)


def sort_pairs(expert: Value, end: End, chosen: Given, pairs: Given) -> None:
    """A *pair* is a row and one of its choices. Each expert gets a list: how many it has, and then which."""
    listed, count = end.y + expert.wide * (pairs + 1), Variable(tl.full((), 0, i32))
    with loop(pairs, step=_SORTED_AT_ONCE) as start:
        places = start + indices(_SORTED_AT_ONCE)
        own = (places < pairs) & (chosen + places).load(places < pairs).equals(expert)
        (listed + count.value + own.to(i32).running_sum()).store(places, own)
        count.value += own.to(i32).sum()
    listed.store(count.value)


def expert_matmul(
    item: Value,
    end: End,
    matrix: Matrix,
    x: Activations,
    lists: Given,
    pairs: Given,
    turns: Given,
    sharing: int,
    tiling: Tiling,
) -> None:
    """`turns` items take a strip of an expert through its pairs. One that nobody chose reads no weights."""
    strips = ceil_div(matrix.outputs, tiling.outputs)
    expert, outputs = item // turns // strips, item // turns % strips * tiling.outputs + indices(tiling.outputs)
    listed = lists + expert.wide * (pairs + 1)
    count = listed.load()
    with loop(count, start=item % turns * tiling.rows, step=turns * tiling.rows) as start:
        places = start + indices(tiling.rows)
        own = (listed + 1 + tl.minimum(places, count - 1)).load()
        total = product(matrix, outputs, x.reader(own // sharing, matrix), tiling, expert * matrix.expert_rows)
        put_tile(end, x.scaled(total, own // sharing), own, outputs, places < count)
