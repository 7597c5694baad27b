"""Mathematical functions, built from operators so that no kernel needs a C library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ferrule.jit.tracing import target
from ferrule.jit.values import Operand, Value, f32, i32, select, unify

_ROUNDER = 1.5 * 2**23  # in a sum with this, a float's lowest bit is worth 1


def maximum(a: Operand, b: Operand) -> Value:
    """Gives `b` if either is NaN."""
    first, second = unify(a, b)
    return select(first > second, first, second)


def minimum(a: Operand, b: Operand) -> Value:
    """Gives `b` if either is NaN."""
    first, second = unify(a, b)
    return select(first < second, first, second)


def clamp(x: Value, lowest: Operand, highest: Operand) -> Value:
    """Gives `lowest` for NaN."""
    return minimum(maximum(x, lowest), highest)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once where the instruction set can."""
    return target().multiply_add(*unify(a, b, c))


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def nearest(x: Value) -> Value:
    """The nearest whole float, ties to even. For magnitudes under 2^22."""
    return x + _ROUNDER - _ROUNDER


def nearest_integer(x: Value) -> Value:
    """Like `nearest`, as i32; unlike a conversion, it is defined for NaN."""
    return (x + _ROUNDER).view(i32) - f32(_ROUNDER).view(i32)


def exp(x: Value) -> Value:
    """e^x to 2 parts in 10^7, and exactly 1 at 0. Results stop growing near 2^127, and are 0 under 2^-125."""
    bounded = minimum(88.0, maximum(-87.0, x))
    shifted = fma(bounded, 1 / math.log(2), _ROUNDER)
    power = shifted - _ROUNDER
    short_log = 0.693359375  # its product with `power` is exact
    rest = fma(power, short_log - math.log(2), fma(power, -short_log, bounded))
    series: Operand = 1 / math.factorial(7)
    for degree in reversed(range(7)):
        series = fma(series, rest, 1 / math.factorial(degree))
    return select(x < -86.5, 0.0, ((shifted.view(i32) + 127) << 23).view(f32) * series)


def fold(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine all lanes into a scalar, halves first."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
    return x


def lane_sum(x: Value) -> Value:
    return fold(x, Value.__add__)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Turn n vectors of n lanes around."""
    n, rows = len(rows), list(rows)
    zipped = [lane + side * n for lane in range(n) for side in (0, 1)]
    for _ in range(n.bit_length() - 1):
        rows = [rows[i].shuffle(half, rows[i + n // 2]) for i in range(n // 2) for half in (zipped[:n], zipped[n:])]
    return rows
