"""Kernels that treat each row by itself. An item is `rows_an_item` rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ferrule import jit
from ferrule.backends.cpu.elementwise import Elementwise
from ferrule.jit import Floats, Longs, Rest, Value, Variable, f32, i32


def rows_an_item(width: int) -> int:
    return max(4096 // width, 8)


@contextmanager
def _each_row(item: Value, rows: Value, width: int) -> Iterator[Value]:
    with jit.loop(jit.minimum((item + 1) * rows_an_item(width), rows), start=item * rows_an_item(width)) as row:
        yield row


@jit.kernel
def map_rows(item: Value, rows: Value, y: Floats, inputs: Rest, *, width: int, function: Elementwise) -> None:
    with _each_row(item, rows, width) as row:
        for column, count in jit.vectors(width, jit.target().lanes):
            (y + row * width + column).store(function.apply(inputs, row, width, column, count), count)


@jit.kernel
def select_rows(item: Value, rows: Value, y: Floats, x: Floats, chosen: Longs, *, width: int) -> None:
    lanes = jit.target().lanes
    with _each_row(item, rows, width) as row:
        for column, count in jit.vectors(width, lanes):
            (y + row * width + column).store((x + chosen[row] * width + column).load(lanes, count), count)


@jit.kernel
def norm(
    item: Value, rows: Value, y: Floats, x: Floats, gain: Floats, *, width: int, epsilon: float, centred: bool
) -> None:
    lanes = jit.target().lanes

    def mean_of(term: Callable[[Value], Value]) -> Value:
        total = Variable(f32(0, lanes))
        for column, count in jit.vectors(width, lanes):
            terms = term((x + row * width + column).load(lanes, count))
            total.value += jit.select(i32(list(range(lanes))) < count, terms, 0)
        return jit.lane_sum(total.value) * (1 / width)

    with _each_row(item, rows, width) as row:
        mean = mean_of(lambda values: values) if centred else 0
        square = mean_of(lambda values: (values - mean) * (values - mean))
        factor = 1 / jit.sqrt(square + epsilon) + square * 0  # squares that overflow give NaN, not a plausible zero
        for column, count in jit.vectors(width, lanes):
            values = (x + row * width + column).load(lanes, count) - mean
            (y + row * width + column).store(values * factor * (gain + column).load(lanes, count), count)


@jit.kernel
def rope(
    item: Value,
    rows: Value,
    y: Floats,
    x: Floats,
    turns: Floats,
    *,
    width: int,
    heads: int,
    pairs: int,
    interleaved: bool,
) -> None:
    """`turns` is [row, pair, cosine then sine]."""
    lanes = jit.target().lanes
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    with _each_row(item, rows, width) as row, jit.loop(heads) as head:
        source, out = (base + row * width + head * (width // heads) for base in (x, y))
        for pair, count in jit.vectors(pairs, lanes):
            turn = (turns + 2 * (row * pairs + pair)).load(2 * lanes, 2 * count)
            cosine, sine = turn.shuffle(evens), turn.shuffle(odds)
            if interleaved:
                both = (source + 2 * pair).load(2 * lanes, 2 * count)
                a, b = both.shuffle(evens), both.shuffle(odds)
            else:
                a, b = ((source + pair + half).load(lanes, count) for half in (0, pairs))
            a, b = jit.fma(a, cosine, -(b * sine)), jit.fma(a, sine, b * cosine)
            if interleaved:
                (out + 2 * pair).store(a.shuffle([i // 2 + i % 2 * lanes for i in range(2 * lanes)], b), 2 * count)
            else:
                (out + pair).store(a, count)
                (out + pair + pairs).store(b, count)
        for column, count in jit.vectors(width // heads - 2 * pairs, lanes):
            (out + 2 * pairs + column).store((source + 2 * pairs + column).load(lanes, count), count)
