"""Recurrences. An item takes its state through all of a run's rows."""

from __future__ import annotations

from typing import NamedTuple

from ferrule.backends.cuda.kernels.ends import End, Given
from ferrule.backends.cuda.kernels.matrix import Matrix
from ferrule.backends.cuda.kernels.rowwise import Heads
from ferrule.backends.cuda.kernels.tables import Span, state_at
from ferrule.backends.cuda.language import (
    Value,
    Variable,
    barrier,
    ceil_div,
    indices,
    loop,
    power_of_two,
    tl,
    when,
)

DELTA_STRIP = 16  # of a head's values


class DeltaInputs(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    decay: Given
    rate: Given


def delta_rule(item: Value, end: End, runs: Given, place: Given, given: DeltaInputs) -> None:
    """A head's state is [value, key], so that each sum stays within a warp."""
    (q, k, v, decay, rate), strips = given, ceil_div(end.width, DELTA_STRIP)
    span, head = Span.of(runs, item // strips // v.heads), item // strips % v.heads
    keys, values = (
        indices(power_of_two(k.width))[None, :],
        (item % strips * DELTA_STRIP + indices(DELTA_STRIP))[:, None],
    )
    places, mask = (head * v.width + values) * k.width + keys, (keys < k.width) & (values < v.width)
    with when(span.rows > 0):
        state = Variable((state_at(span.slot, place) + places).load(mask & (span.position > 0)))
        with loop(span.rows) as index:
            row = span.first_row + index
            query, key = (each.load(row, head % k.heads, keys, keys < k.width) for each in (q, k))
            value = v.load(row, head, values, values < v.width)
            kept, speed = ((each + row.wide * v.heads + head).load() for each in (decay, rate))
            decayed = state.value * kept
            state.value = decayed + key * ((value - (decayed * key).sum(1, keep=True)) * speed)
            end.put((state.value * query).sum(1, keep=True), row * v.heads + head, values, values < v.width)
            with when(span.snapshot_rows.equals(index + 1)):
                (state_at(span.snapshot_slot, place) + places).store(state.value, mask)
        (state_at(span.slot, place) + places).store(state.value, mask)


def _sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + tl.exp(x * -1.0))


def _tanh(x: Value) -> Value:
    return 2.0 * _sigmoid(x * 2.0) - 1.0


def lstm(run: Value, end: End, runs: Given, place: Given, matrix: Matrix, x: Given, steps: int, height: int) -> None:
    """One item does a whole run, since each step needs all of the last. The state is the output, then the cell."""
    span, width, every = Span.of(runs, run), end.width, indices(power_of_two(end.width))
    state, inside = state_at(span.slot, place), every < width
    with when((span.rows > 0) & span.position.equals(0)):
        for part in (0, width):
            (state + part + every).store(0.0, inside)
    with loop(span.rows * steps) as index:
        step = span.first_row.wide * steps + index
        barrier()
        with loop(width, step=height) as start:
            units = tl.minimum(start + indices(height), width - 1)
            gates = [Variable((x + (step * 4 + gate) * width + units).load()) for gate in range(4)]
            with loop(matrix.units) as unit:
                for gate, total in enumerate(gates):
                    for columns, weights in matrix.floats(gate * width + units, height, unit):
                        total.value += (weights * (state + columns).load(columns < width)).sum(1)
            admit, keep, fresh, emit = (total.value for total in gates)
            cell = _sigmoid(keep) * (state + width + units).load() + _sigmoid(admit) * _tanh(fresh)
            barrier()
            (state + width + units).store(cell, start + indices(height) < width)
            end.put(_sigmoid(emit) * _tanh(cell), step, units, start + indices(height) < width)
        barrier()
        output = (end.y + step * width + every).load(inside)
        (state + every).store(output, inside)
        with when((span.snapshot_rows * steps).equals(index + 1)):
            copy = state_at(span.snapshot_slot, place) + every
            copy.store(output, inside)
            (copy + width).store((state + width + every).load(inside), inside)
