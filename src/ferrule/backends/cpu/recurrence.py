"""Recurrences, which run step by step inside one launch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ferrule import jit
from ferrule.backends.cpu.matmul.method import Job, Method
from ferrule.backends.cpu.spans import Span
from ferrule.formats.tensor_types import TensorType
from ferrule.graph.ops import Weight
from ferrule.jit import Floats, Longs, Pointer, Target, Value, Variable, f32, i64, u8

LSTM_STATE_VECTORS = 3  # the cell, and the outputs of the last even step and the last odd one


@dataclass(frozen=True, eq=False)
class GatesTogether:
    """An LSTM's weight with its rows as [channel, gate], so that a panel has all that its channels need."""

    source: Weight
    name: str
    shape: tuple[int, ...]
    type: TensorType

    def raw(self) -> NDArray[np.uint8]:
        return self.source.raw()[np.arange(self.shape[0]).reshape(4, -1).T.ravel()]

    def release(self) -> None:
        self.source.release()


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + jit.exp(-x))


def _tanh(x: Value) -> Value:
    return 2 * _sigmoid(2 * x) - 1


@jit.kernel
def lstm(
    item: Value,
    spans: Longs,
    panels: Longs,
    x: Floats,
    place: Value,
    y: Floats,
    *,
    method: Method,
    steps: int,
    width: int,
) -> None:
    """A wave is a step, and an item is one vector of its channels."""
    lanes = jit.target().lanes
    step, job = item // jit.ceil_div(width, lanes), item % jit.ceil_div(width, lanes)
    span, channel, count = Span.of(spans, step // steps), job * lanes, width - job * lanes
    age, sums = step + (span.position - span.first_row) * steps, jit.scratch(f32, 4 * lanes)
    cell = span.state(place) + channel
    older, newer = (span.state(place) + (1 + (age + turn) % 2) * width for turn in (0, 1))
    sums.store(f32(0, 4 * lanes))
    with jit.when(age.equals(0)):
        cell.store(f32(0, lanes), count)
    with jit.when(age > 0):
        own, depth = panels + job * method.panels, i64(width)
        method.multiply(Job(own, older.cast(u8), i64(0), i64(1), i64(4 * lanes), depth, sums, depth))
    admit, keep, new, emit = (
        (x + (4 * step + gate) * width + channel).load(lanes, count)
        + sums.load(4 * lanes).shuffle(range(gate, 4 * lanes, 4))
        for gate in range(4)
    )
    memory = jit.fma(_sigmoid(keep), cell.load(lanes, count), _sigmoid(admit) * _tanh(new))
    cell.store(memory, count)
    for out in (newer, y + step * width):
        (out + channel).store(_sigmoid(emit) * _tanh(memory), count)


@dataclass(frozen=True)
class DeltaShape:
    """A head's matrix is cut into *strips* of columns, which have nothing to do with each other."""

    key_heads: int
    key_width: int
    heads: int
    value_width: int
    target: Target

    @property
    def vectors(self) -> int:
        """Across a strip: enough to keep the multipliers busy, and few enough for the first-level cache."""
        return min(jit.ceil_div(self.value_width, self.target.lanes), 4)

    @property
    def strips_a_head(self) -> int:
        return jit.ceil_div(self.value_width, self.vectors * self.target.lanes)

    @property
    def strip_floats(self) -> int:
        return self.key_width * self.vectors * self.target.lanes


@jit.kernel
def delta_rule(
    item: Value,
    spans: Longs,
    starts: Longs,
    runs: Value,
    place: Value,
    y: Floats,
    q: Floats,
    k: Floats,
    v: Floats,
    decays: Floats,
    rates: Floats,
    *,
    shape: DeltaShape,
) -> None:
    """An item takes one strip through all the rows of one run. `starts` has each run's first row."""
    lanes, span, strip = shape.target.lanes, Span.of(spans, starts[item % runs]), item // runs
    head, first_column = strip // shape.strips_a_head, strip % shape.strips_a_head * (shape.vectors * lanes)
    state, offsets = span.state(place) + strip * shape.strip_floats, range(0, shape.vectors * lanes, lanes)
    counts = [shape.value_width - first_column - offset for offset in offsets]
    with jit.when(span.position.equals(0)), jit.loop(shape.strip_floats, step=lanes) as index:
        (state + index).store(f32(0, lanes))

    def key_start(step: Value) -> Value:
        row = span.first_row + jit.minimum(step, span.rows - 1)
        return (row * shape.key_heads + head % shape.key_heads) * shape.key_width

    def cells(channel: Value) -> list[Pointer]:
        return [state + channel * offsets.stop + offset for offset in offsets]

    # What a row's key recalls is summed while the row before it writes the state, so each row is one pass.
    recalled = [Variable(f32(0, lanes)) for _ in offsets]
    with jit.loop(shape.key_width) as channel:
        for cell, total in zip(cells(channel), recalled, strict=True):
            total.value = jit.fma(cell.load(lanes), k[key_start(i64(0)) + channel], total.value)
    with jit.loop(span.rows) as step:
        own, keys, next_keys = (span.first_row + step) * shape.heads + head, key_start(step), key_start(step + 1)
        decay, start = decays[own], own * shape.value_width + first_column
        corrections = [
            ((v + start + offset).load(lanes, count) - total.value * decay) * rates[own]
            for offset, count, total in zip(offsets, counts, recalled, strict=True)
        ]
        results = [Variable(f32(0, lanes)) for _ in offsets]
        for total in recalled:
            total.value = 0
        with jit.loop(shape.key_width) as channel:
            key, query, next_key = k[keys + channel], q[keys + channel], k[next_keys + channel]
            for cell, correction, result, total in zip(cells(channel), corrections, results, recalled, strict=True):
                cell.store(new := jit.fma(correction, key, cell.load(lanes) * decay))
                result.value, total.value = jit.fma(new, query, result.value), jit.fma(new, next_key, total.value)
        for offset, count, result in zip(offsets, counts, results, strict=True):
            (y + start + offset).store(result.value, count)
        with jit.when(span.snapshot_rows.equals(step + 1)):
            jit.copy(span.snapshot(place) + strip * shape.strip_floats, state, shape.strip_floats)
