"""Mathematical functions, built from operators so that no kernel needs a C library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from ferrule.jit.tracing import target
from ferrule.jit.values import Index, Operand, Value, f32, i32, select, unify

Whole = TypeVar("Whole", int, Value)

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


def log(x: Value) -> Value:
    """To 2 parts in 10^7, for normal numbers above 0. Infinity and NaN give NaN."""
    power = (x.view(i32) - f32(0.5**0.5).view(i32)) >> 23
    near_one = (x.view(i32) - (power << 23)).view(f32)
    ratio = (near_one - 1) / (near_one + 1)
    series: Operand = 2 / 9
    for degree in (7, 5, 3, 1):
        series = fma(series, ratio * ratio, 2 / degree)
    return fma(power.to(f32), math.log(2), series * ratio) + x * 0


def sin(x: Value) -> Value:
    """To 2 parts in 10^7 for magnitudes under 10^4, where the products below are exact."""
    shifted = fma(x, 1 / math.pi, _ROUNDER)
    half_turns, rest = shifted - _ROUNDER, x
    short_parts = 3.140625, 2029 / 2**21
    for part in (*short_parts, math.pi - sum(short_parts)):
        rest = fma(half_turns, -part, rest)
    rest = clamp(rest, -1.6, 1.6) + x * 0  # however large x is, the result stays bounded, and NaN stays
    square = rest * rest
    series: Operand = 1 / math.factorial(13)
    for degree in range(11, 1, -2):
        series = fma(series, square, (-1) ** (degree // 2) / math.factorial(degree))
    return (fma(rest * square, series, rest).view(i32) ^ shifted.view(i32) << 31).view(f32)


def fold(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine all lanes into a scalar, halves first."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
    return x


def lane_sum(x: Value) -> Value:
    return fold(x, Value.__add__)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of these rows. Both counts are powers of two, and a row is no longer than a column."""
    width, height, parts = rows[0].lanes, len(rows), list(rows)
    while len(parts) > width:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    for _ in range(width.bit_length() - 1):
        pairs = list(zip(parts[::2], parts[1::2], strict=True))
        parts = [a.shuffle(range(side, 2 * height, 2), b) for side in (0, 1) for a, b in pairs]
    return parts


def ceil_div(a: Whole, b: Index) -> Whole:
    """For Python's integers and a kernel's alike."""
    return (a + (b - 1)) // b  # type: ignore[return-value, operator]
