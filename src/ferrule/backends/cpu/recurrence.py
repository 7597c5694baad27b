"""Recurrences, which run step by step inside one kernel. An item is a row, and each run's first does the work."""

from ferrule import jit
from ferrule.backends.cpu.matmul.method import Job, Method
from ferrule.backends.cpu.spans import Span
from ferrule.jit import Floats, Longs, Value, f32, i64, u8


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + jit.exp(-x))


def _tanh(x: Value) -> Value:
    return 2 * _sigmoid(2 * x) - 1


@jit.kernel
def lstm(
    row: Value,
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
    span, lanes = Span.of(spans, row), jit.target().lanes
    output, cell = span.state(place), span.state(place) + width
    jobs = jit.ceil_div(4 * width, method.columns)
    sums = jit.scratch(f32, jobs * method.columns)
    with jit.when(row.equals(span.first_row)):
        with jit.when(span.position.equals(0)), jit.loop(2 * width) as index:
            output[index] = 0
        with jit.loop((row + span.rows) * steps, start=row * steps) as step:
            with jit.loop(jobs) as job:
                own, out, depth = panels + job * method.panels, sums + job * method.columns, i64(width)
                method.multiply(Job(own, output.cast(u8), i64(0), i64(1), i64(method.columns), depth, out, depth))
            for channel, count in jit.vectors(width, lanes):
                admit, keep, new, emit = (
                    (x + step * (4 * width) + channel + gate).load(lanes, count)
                    + (sums + channel + gate).load(lanes, count)
                    for gate in range(0, 4 * width, width)
                )
                memory = jit.fma(_sigmoid(keep), (cell + channel).load(lanes, count), _sigmoid(admit) * _tanh(new))
                (cell + channel).store(memory, count)
                for out in (output, y + step * width):
                    (out + channel).store(_sigmoid(emit) * _tanh(memory), count)
