"""Kernels that treat each row by itself. An item is `rows_an_item` rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ferrule import jit
from ferrule.backends.cpu.elementwise import Elementwise
from ferrule.jit import Floats, Ints, Longs, Rest, Value, Variable, f32, i32, i64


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
    with _each_row(item, rows, width) as row:
        jit.copy(y + row * width, x + chosen[row] * width, width)


@jit.kernel
def mean_rows(item: Value, rows: Value, y: Floats, x: Floats, ranges: Longs, *, width: int) -> None:
    """`ranges` is [row of the result, the first row of `x` and then their number]."""
    lanes = jit.target().lanes
    with _each_row(item, rows, width) as row:
        first, number = ranges[2 * row], ranges[2 * row + 1]
        for column, count in jit.vectors(width, lanes):
            total = Variable(f32(0, lanes))
            with jit.loop(first + number, start=first) as source:
                total.value += (x + source * width + column).load(lanes, count)
            (y + row * width + column).store(total.value / number.to(f32), count)


@jit.kernel
def slice_rows(item: Value, rows: Value, y: Floats, x: Floats, start: Value, *, width: int, stride: int) -> None:
    with _each_row(item, rows, width) as row:
        jit.copy(y + row * width, x + row * stride + start, width)


@jit.kernel
def top_k(item: Value, rows: Value, y: Ints, x: Ints, *, width: int, experts: int) -> None:
    """Scores are ordered as integers, so the ids are distinct and in range even among NaNs."""
    lanes, taken = jit.target().lanes, -(1 << 31)
    keys, places = jit.scratch(i32, experts + lanes), i32(list(range(lanes)))
    with _each_row(item, rows, width) as row:
        for start, count in jit.vectors(experts, lanes):
            bits = (x + row * experts + start).load(lanes, count)
            (keys + start).store(jit.select(places < count, jit.select(bits < 0, taken - bits, bits), taken))
        with jit.loop(width) as rank:
            best, place = Variable(i32(taken, lanes)), Variable(places)
            with jit.loop(experts, step=lanes) as start:
                loaded = (keys + start).load(lanes)
                place.value = jit.select(loaded > best.value, places + start.to(i32), place.value)
                best.value = jit.maximum(loaded, best.value)
            greatest = best.value.equals(jit.fold(best.value, jit.maximum))
            y[row * width + rank] = winner = jit.fold(jit.select(greatest, place.value, experts), jit.minimum)
            keys[winner.to(i64)] = taken


@jit.kernel
def mix(
    item: Value, rows: Value, y: Floats, x: Floats, scores: Floats, ids: Ints, *, width: int, experts: int, chosen: int
) -> None:
    lanes = jit.target().lanes
    with _each_row(item, rows, width) as row:
        own = [scores[row * experts + ids[row * chosen + rank].to(i64)] for rank in range(chosen)]
        odds = [jit.exp(score - own[0]) for score in own]
        inverse = 1 / sum(odds[1:], odds[0])
        shares = [each * inverse for each in odds]
        for column, count in jit.vectors(width, lanes):
            total = f32(0, lanes)
            for rank, share in enumerate(shares):
                total = jit.fma((x + (row * chosen + rank) * width + column).load(lanes, count), share, total)
            (y + row * width + column).store(total, count)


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
        jit.copy(out + 2 * pairs, source + 2 * pairs, width // heads - 2 * pairs)
