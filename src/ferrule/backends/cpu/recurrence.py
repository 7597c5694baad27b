"""Recurrences, which run step by step inside one launch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ferrule import jit
from ferrule.backends.cpu.matmul.method import Job, Method
from ferrule.backends.cpu.spans import Span
from ferrule.formats.tensor_types import TensorType
from ferrule.graph.ops import Weight
from ferrule.jit import Floats, Longs, Value, f32, i64, u8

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
