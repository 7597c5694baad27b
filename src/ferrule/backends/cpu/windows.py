"""Convolutions' windows. Nothing is copied: a table points each tap at the signal, its history or zeros."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule import jit
from ferrule.backends.cpu.elementwise import Elementwise, finish
from ferrule.backends.cpu.spans import SignalShape, Span
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Window
from ferrule.jit import Floats, Longs, Pointer, Rest, Value, f32


@dataclass(frozen=True)
class Shape:
    signal: SignalShape
    window: Window

    @staticmethod
    def of(x: Tensor, window: Window) -> Shape:
        return Shape(SignalShape.of(x), window)


class _Steps:
    """A run's steps, numbered from its first. Those before it are the history, or padding."""

    def __init__(self, span: Span, x: Pointer, place: Value, shape: Shape) -> None:
        self._window, self._channels = shape.window, shape.signal.channels
        self._own = x + span.first_row * (shape.signal.steps * self._channels)
        self._earliest = jit.select(span.position > 0, jit.i64(-shape.window.history), 0)
        self.real, self.history = span.real_steps(shape.signal), span.state(place)

    def own(self, step: Value) -> Value:
        return (self._own + step * self._channels).address

    def address(self, step: Value) -> Value:
        window, earliest, real = self._window, self._earliest, self.real
        if window.edges == "repeat":
            step = jit.clamp(step, earliest, real - 1)
        elif window.edges == "reflect":  # a signal too short to mirror goes on with zeros
            right = jit.ceil_div(real, window.stride) * window.stride - real + window.after
            last = jit.select(earliest < 0, real - 1, jit.maximum(real - 1, jit.maximum(right, window.before)))
            step = jit.select(step < earliest, -step, jit.select(step > last, 2 * last - step, step))
        remembered = (self.history + (step + window.history) * self._channels).address
        zeros = jit.table(np.zeros(self._channels, np.float32)).address
        return jit.select((step >= earliest) & (step < real), jit.select(step < 0, remembered, self.own(step)), zeros)


@jit.kernel
def locate(row: Value, spans: Longs, x: Floats, place: Value, table: Longs, *, shape: Shape) -> None:
    """Fill a row's part of the table [window, tap]."""
    span, window = Span.of(spans, row), shape.window
    steps, count = _Steps(span, x, place, shape), shape.signal.steps // window.stride
    with jit.loop(count) as index:
        first = ((row - span.first_row) * count + index) * window.stride - window.before
        out = table + (row * count + index) * window.taps
        inside = (first >= 0) & (first + (window.taps - 1) * window.dilation < steps.real)
        with jit.when(inside), jit.loop(window.taps) as tap:
            out[tap] = steps.own(first + tap * window.dilation)
        with jit.when(~inside), jit.loop(window.taps) as tap:
            out[tap] = steps.address(first + tap * window.dilation)


@jit.kernel
def remember(row: Value, spans: Longs, x: Floats, place: Value, *, shape: Shape) -> None:
    """Each run's first row does the work. Steps only move to earlier places, so none is lost."""
    span, kept, channels = Span.of(spans, row), shape.window.history, shape.signal.channels
    steps = _Steps(span, x, place, shape)
    for rows, history in ((span.snapshot_rows, span.snapshot(place)), (span.rows, steps.history)):
        with jit.when(row.equals(span.first_row) & (rows > 0)), jit.loop(kept) as step:
            source = Pointer.at(steps.address(rows * shape.signal.steps - kept + step), f32)
            jit.copy(history + step * channels, source, channels)


@jit.kernel
def filter_channels(
    row: Value,
    spans: Longs,
    table: Longs,
    kernel: Floats,
    y: Floats,
    operands: Rest,
    *,
    steps: int,
    taps: int,
    channels: int,
    width: int,
    then: Elementwise | None,
) -> None:
    lanes = jit.target().lanes
    with jit.loop((row + 1) * steps, start=row * steps) as step, jit.loop(width, step=channels) as phase:
        sources = [Pointer.at(table[step * taps + tap], f32) for tap in range(taps)]
        for channel, count in jit.vectors(channels, lanes):
            total = f32(0, lanes)
            for tap, source in enumerate(sources):
                weights = (kernel + tap * width + phase + channel).load(lanes, count)
                total = jit.fma((source + channel).load(lanes, count), weights, total)
            finish(then, operands, y, step, width, phase + channel, count, total)
