"""Normalizing over a whole signal, in three passes whose items are rows. The sums are in float64."""

from ferrule import jit
from ferrule.backends.cpu.elementwise import Elementwise, finish
from ferrule.backends.cpu.spans import SignalShape, Span
from ferrule.graph.ops import ClipNorm
from ferrule.jit import Bytes, Floats, Longs, Rest, Value, Variable, f32, f64


@jit.kernel
def sum_row(row: Value, spans: Longs, x: Floats, sums: Bytes, *, signal: SignalShape, groups: int) -> None:
    """`sums` is [row, group, values then squares]."""
    span, lanes, width = Span.of(spans, row), jit.target().lanes, signal.channels // groups
    real = jit.minimum(span.real_steps(signal) - (row - span.first_row) * signal.steps, signal.steps)
    with jit.loop(groups) as group:
        values, squares = Variable(f64(0, lanes)), Variable(f64(0, lanes))
        with jit.loop(real) as step:
            start = x + (row * signal.steps + step) * signal.channels + group * width
            for channel, count in jit.vectors(width, lanes):
                loaded = (start + channel).load(lanes, count).to(f64)
                values.value, squares.value = values.value + loaded, jit.fma(loaded, loaded, squares.value)
        out = sums.cast(f64) + 2 * (row * groups + group)
        out[0], out[1] = jit.lane_sum(values.value), jit.lane_sum(squares.value)


@jit.kernel
def sum_run(row: Value, spans: Longs, sums: Bytes, moments: Floats, *, signal: SignalShape, op: ClipNorm) -> None:
    """Each run's first row gets, in `moments`, each channel's mean and then its inverse deviation."""
    span, width = Span.of(spans, row), signal.channels // op.groups
    with jit.when(row.equals(span.first_row)), jit.loop(op.groups) as group:
        total = Variable(f64(0, 2))
        with jit.loop(row + span.rows, start=row) as other:
            total.value += (sums.cast(f64) + 2 * (other * op.groups + group)).load(2)
        means = total.value / (span.real_steps(signal) * width).to(f64)
        inverse = 1 / jit.sqrt(jit.maximum(0, means[1] - means[0] * means[0]) + op.epsilon)
        with jit.loop((group + 1) * width, start=group * width) as channel:
            moments[2 * row * signal.channels + channel] = means[0].to(f32)
            moments[(2 * row + 1) * signal.channels + channel] = inverse.to(f32)


@jit.kernel
def apply(
    row: Value,
    spans: Longs,
    x: Floats,
    moments: Floats,
    y: Floats,
    operands: Rest,
    *,
    signal: SignalShape,
    then: Elementwise | None,
) -> None:
    lanes, width = jit.target().lanes, signal.channels
    means = moments + 2 * width * Span.of(spans, row).first_row
    with jit.loop((row + 1) * signal.steps, start=row * signal.steps) as step:
        for channel, count in jit.vectors(width, lanes):
            value, mean, inverse = (
                (at + channel).load(lanes, count) for at in (x + step * width, means, means + width)
            )
            finish(then, operands, y, step, width, channel, count, (value - mean) * inverse)
