"""How a kernel's result is stored: through the map that follows it, and in the forms that products want it in."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from ferrule.backends.cuda.language import Value, f16, i8, indices, nearest_whole, tl
from ferrule.graph.expression import Expression
from ferrule.graph.fusion import Origin

Given: TypeAlias = Any  # a Buffer or a Number in a step, and a Value in its kernel
GROUP = 32
_HALF_PEAK = 16384.0

_FUNCTIONS = {"exp": tl.exp, "log": tl.log, "sin": tl.sin, "maximum": lambda least, x: tl.where(x < least, least, x)}


class Rounded(NamedTuple):
    """Activations in int8, with a scale for each group."""

    codes: Given
    terms: Given  # [group, 4]: the scale; the sums of all of it, its first half and its second half


class Halves(NamedTuple):
    """Activations in F16. Each row is scaled to fit, since real ones leave F16's range."""

    values: Given
    scales: Given


class End(NamedTuple):
    y: Given
    width: int = 1
    then: Expression | None = None
    operands: tuple[tuple[Origin, Given], ...] = ()
    rounded: Rounded | None = None  # only for kernels that put whole groups
    halves: Halves | None = None  # only for those that put whole rows, as [row, column]

    @property
    def outputs(self) -> tuple[Any, ...]:
        return self.y, self.rounded, self.halves

    def put(self, value: Value, row: Value, column: Value, mask: Value, place: Value | None = None) -> None:
        place = place or row.wide * self.width + column
        if self.then:
            offsets = {"rows": place, "vector": column, "scalars": row}
            inputs = [
                value if origin == "computed" else (start + offsets[origin].like(place)).load(mask)
                for origin, start in self.operands
            ]
            value = self.then.evaluate(inputs, _FUNCTIONS).like(place)
        if self.y:
            (self.y + place).store(value, mask)
        if self.rounded:
            _put_rounded(self.rounded, *(each.like(place).in_groups(GROUP) for each in (value, place, mask)))
        if self.halves:
            peak = tl.maximum(tl.where(mask, tl.abs(value), 0.0).max(1, keep=True), 1e-30)
            (self.halves.values + place).store((value * (_HALF_PEAK / peak)).to(f16), mask)
            (self.halves.scales + row.like(place)).store((peak / _HALF_PEAK).like(place), mask & column.equals(0))


def to_bytes(groups: Value) -> tuple[Value, Value]:
    """[group, value] -> whole numbers up to 127, and [group, 1] scales, which are NaN if a value is not finite."""
    peak = tl.maximum(tl.abs(groups).max(1, keep=True), 1e-30)
    codes = nearest_whole(groups * tl.div_rn(127.0, peak))
    return codes, peak / 127.0 + (groups * 0.0).sum(1, keep=True)


def _put_rounded(out: Rounded, values: Value, places: Value, mask: Value) -> None:
    (codes, scale), lane = to_bytes(values), indices(GROUP)[None, :]
    (out.codes + places).store(codes.to(i8), mask)
    first, whole = tl.where(lane < GROUP // 2, codes, 0.0).sum(1, keep=True), codes.sum(1, keep=True)
    term = tl.where(lane < 2, tl.where(lane < 1, 1.0, whole), tl.where(lane < 3, first, whole - first))
    (out.terms + (places >> 5 << 2) + lane).store(term * scale, mask & (lane < 4))
