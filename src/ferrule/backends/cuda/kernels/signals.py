"""Convolutions, which read each tap where it lies: in the signal, or in its history. And norms over a whole signal."""

from __future__ import annotations

from typing import NamedTuple

from ferrule.backends.cuda.kernels.ends import End, Given
from ferrule.backends.cuda.kernels.matmul import Tiling, product, put_tile
from ferrule.backends.cuda.kernels.matrix import TILE_COLUMNS, Columns, Matrix
from ferrule.backends.cuda.kernels.rowwise import STRIP, Strip
from ferrule.backends.cuda.kernels.tables import Span, state_at
from ferrule.backends.cuda.language import (
    Value,
    Variable,
    barrier,
    ceil_div,
    f32,
    f64,
    indices,
    loop,
    power_of_two,
    tl,
    when,
    zeros,
)
from ferrule.graph.ops import ClipNorm, Window

FILTERED = 512  # values an item


class Signal(NamedTuple):
    x: Given
    steps: int  # in a row
    channels: int
    surplus: int


class Windows(NamedTuple):
    signal: Signal
    window: Window
    place: Given  # of the history, in a slot

    def read(self, span: Span, step: Value, channel: Value, wanted: Value) -> Value:
        """Steps are numbered from a run's first. Those before it are the history, or padding."""
        (x, steps, channels, surplus), window = self.signal, self.window
        real, earliest = span.real_steps(steps, surplus), tl.where(span.position > 0, -window.history, 0)
        if window.edges == "repeat":
            step = tl.minimum(tl.maximum(step, earliest), real - 1)
        elif window.edges == "reflect":  # a signal too short to mirror goes on with zeros
            right = ceil_div(real, window.stride) * window.stride - real + window.after
            last = tl.where(earliest < 0, real - 1, tl.maximum(real - 1, tl.maximum(right, window.before)))
            step = tl.where(step < earliest, 0 - step, tl.where(step > last, 2 * last - step, step))
        start = x + (span.first_row.wide * steps + step) * channels
        if window.history:
            start = tl.where(step < 0, state_at(span.slot, self.place) + (step + window.history) * channels, start)
        return (start + channel).load(wanted & (step >= earliest) & (step < real))

    def opening(self, spans: Value, result: Value) -> tuple[Span, Value]:
        """The run of a step of the result, and where its window starts."""
        count = self.signal.steps // self.window.stride
        span = Span.of(spans, result // count)
        return span, (result - span.first_row * count) * self.window.stride - self.window.before


def convolve(item: Value, end: End, matrix: Matrix, x: Windows, spans: Given, count: Given, tiling: Tiling) -> None:
    strips, channels = ceil_div(matrix.outputs, tiling.outputs), x.signal.channels
    places = item // strips * tiling.rows + indices(tiling.rows)
    outputs = item % strips * tiling.outputs + indices(tiling.outputs)
    span, opening = x.opening(spans, tl.minimum(places, count - 1)[None, :])

    def read(columns: Columns) -> Value:
        first, every = columns.first, columns.all[:, None]
        if channels % TILE_COLUMNS:
            return x.read(span, opening + every // channels * x.window.dilation, every % channels, every < matrix.depth)
        # They are all of one tap, so whole vectors are loaded.
        own = first // TILE_COLUMNS % (channels // TILE_COLUMNS) * TILE_COLUMNS + indices(TILE_COLUMNS)[:, None]
        return x.read(span, opening + first // channels * x.window.dilation, own, first < matrix.depth)

    put_tile(end, product(matrix, outputs, read, tiling), places, outputs, places < count)


def filter_shape(width: int) -> tuple[int, int]:
    """An item's steps and columns."""
    columns = power_of_two(width, high=FILTERED)
    return FILTERED // columns, columns


def filter_channels(item: Value, end: End, x: Windows, kernel: Given, spans: Given, count: Given) -> None:
    height, width = filter_shape(end.width)
    strips, total = ceil_div(end.width, width), Variable(zeros(height, width))
    places, columns = (
        (item // strips * height + indices(height))[:, None],
        (item % strips * width + indices(width))[None, :],
    )
    (span, opening), inside = x.opening(spans, tl.minimum(places, count - 1)), columns < end.width
    with loop(x.window.taps) as tap:
        values = x.read(span, opening + tap * x.window.dilation, columns % x.signal.channels, inside)
        total.value += values * (kernel + tap * end.width + columns).load(inside)
    end.put(total.value, places, columns, (places < count) & inside)


def remembered_channels(x: Windows) -> int:
    return power_of_two(x.signal.channels, high=max(STRIP // power_of_two(x.window.history), 1))


def remember(item: Value, _: End, x: Windows, runs: Given) -> None:
    """An item has the whole history of some channels, and reads it all before it writes."""
    width, kept, channels = remembered_channels(x), x.window.history, x.signal.channels
    span, steps = Span.of(runs, item // ceil_div(channels, width)), indices(power_of_two(kept))[:, None]
    columns = (item % ceil_div(channels, width) * width + indices(width))[None, :]
    copies = []
    for rows, slot in ((span.snapshot_rows, span.snapshot_slot), (span.rows, span.slot)):
        mask = (steps < kept) & (columns < channels) & (rows > 0)
        copies.append((slot, x.read(span, rows * x.signal.steps - kept + steps, columns, mask), mask))
    barrier()
    for slot, values, mask in copies:
        (state_at(slot, x.place) + steps * channels + columns).store(values, mask)


def sum_row(item: Value, end: End, x: Signal, spans: Given, groups: int) -> None:
    """[row, group, values then squares], in float64."""
    row, width = item // groups, x.channels // groups
    span, sums = Span.of(spans, row), [Variable(zeros(STRIP).to(f64)) for _ in range(2)]
    count = tl.minimum(span.real_steps(x.steps, x.surplus) - (row - span.first_row) * x.steps, x.steps) * width
    with loop(count, step=STRIP) as start:
        at = start + indices(STRIP)
        places = (row.wide * x.steps + at // width) * x.channels + item % groups * width + at % width
        values = (x.x + places).load(at < count).to(f64)
        sums[0].value, sums[1].value = sums[0].value + values, sums[1].value + values * values
    for field, total in enumerate(sums):
        (end.y + 2 * item + field).store(total.value.sum())


def sum_run(item: Value, end: End, x: Signal, runs: Given, sums: Given, op: ClipNorm) -> None:
    """[a run's first row, group, mean then inverse deviation]"""
    span, group = Span.of(runs, item // op.groups), item % op.groups
    with when(span.rows > 0):
        totals = [Variable(zeros(STRIP).to(f64)) for _ in range(2)]
        with loop(span.rows, step=STRIP) as start:
            rows = start + indices(STRIP)
            for field, total in enumerate(totals):
                total.value += (sums + 2 * ((span.first_row + rows) * op.groups + group) + field).load(rows < span.rows)
        count = span.real_steps(x.steps, x.surplus).to(f64) * float(x.channels // op.groups)
        mean, square = (total.value.sum() / count for total in totals)
        out = end.y + 2 * (span.first_row * op.groups + group)
        out.store(mean.to(f32))
        (out + 1).store(tl.rsqrt(tl.maximum((square - mean * mean).to(f32), 0.0) + op.epsilon))


def normalize(item: Value, end: End, count: Given, x: Signal, spans: Given, moments: Given, groups: int) -> None:
    strip = Strip.of(item, end, count)
    first_row = Span.of(spans, tl.where(strip.mask, strip.row // x.steps, 0)).first_row
    own = moments + 2 * (first_row * groups + strip.column // (x.channels // groups))
    end.put(((x.x + strip.place).load(strip.mask) - own.load()) * (own + 1).load(), *strip)
