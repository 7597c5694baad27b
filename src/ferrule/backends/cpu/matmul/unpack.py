"""A format's description, evaluated in a kernel over one block of a panel."""

import operator
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule import jit
from ferrule.formats.description import BlockFormat
from ferrule.formats.panels import Piece, block_layout
from ferrule.formats.tensor_types import TensorType
from ferrule.formats.terms import Arithmetic, Bits, Constant, Lookup, Real, Signed, Term, Trit
from ferrule.jit import DType, Pointer, Value, f32, i8, i32, u8, u16, u32


class _Grid(NamedTuple):
    """A grid has so few levels that a point fits four nibbles. Each stands for one weight of every quad."""

    points: NDArray[np.uint16]
    levels: list[list[int]]  # [quad, nibble]


@cache
def _grid(term: Lookup) -> _Grid:
    levels, ranks = np.unique(term.table, return_inverse=True)
    quads = ranks.reshape(len(term.table), -1, 4)
    shifts = np.arange(0, 4, bits := 4 // quads.shape[1])[:, None]
    assert len(levels) <= 1 << bits
    points = (quads << shifts + np.array([0, 8, 4, 12])).sum(axis=(1, 2)).astype(np.uint16)
    return _Grid(points, np.resize(levels, 16)[np.arange(16) >> shifts & (1 << bits) - 1].tolist())


class PanelBlock:
    """Weights are named by their index in the block, which must be known when the kernel is traced."""

    def __init__(self, kind: TensorType, start: Pointer) -> None:
        assert isinstance(kind.storage, BlockFormat)
        self.weight = kind.storage.weight
        self._layout, self._start, self._lanes = block_layout(kind), start, jit.target().lanes
        self._word = cache(self._load_word)
        self.shared = cache(self._shared)
        self._points: dict[Lookup, tuple[list[Value], Iterator[Value]]] = {}

    def codes(self, first: int, bias: int = 0) -> Value:
        """The quad of codes from this weight on, each plus `bias`."""
        return self._quad(self.weight.code, first, bias).view(i32)

    def real(self, term: Term, weight: int) -> Value:
        value = self.shared(term, weight)
        return value if value.dtype == f32 else value.to(f32)

    def decoded(self, first: int) -> list[Value]:
        """Four weights, as floats."""
        weight, codes = self.weight, self.codes(first)
        scale = self.real(weight.scale, first) * self.real(weight.subscale, first)
        values = [scale * (codes << 24 - 8 * byte >> 24).to(f32) for byte in range(4)]
        if weight.offset:
            return [value - self.real(weight.offset, first) * self.real(weight.suboffset, first) for value in values]
        return values

    def _load_word(self, index: int) -> Value:
        slot = self._layout.slots[index]
        return (self._start + slot.offset * self._lanes).cast(DType("u", len(slot.sources))).load(self._lanes).to(u32)

    def _join(self, pieces: list[Piece], repeat: int) -> Value:
        result = u32(0)
        for slot, shift, width, place in pieces:
            moved = self._word(slot) >> shift - place if shift >= place else self._word(slot) << place - shift
            result |= moved & ((1 << width) - 1 << place) * repeat
        return result.view(i32)

    def _shared(self, term: Term, weight: int) -> Value:
        """A term that has one value for this weight and its neighbours."""
        match term:
            case Constant(number):
                return (i32 if isinstance(number, int) else f32)(number, self._lanes)
            case Bits():
                value = self._join(self._layout.pieces[term, weight - weight % term.run], 1)
                return value << 32 - term.width >> 32 - term.width if term.signed else value
            case Real(bits):
                value = self.shared(bits, 0)
                return value.view(f32) if bits.width == 32 else jit.target().from_half(value.to(u16))
            case Arithmetic(operation, left, right):
                return operation(self.shared(left, weight), self.shared(right, weight))
            case Lookup(table, index):
                upper, lower = np.divmod(table.ravel().view(np.uint32), 1 << 16)
                assert not lower.any(), "a table of scales has only the precision of bfloat16"
                found = jit.target().look_up_shorts(upper.astype(np.uint16), [self.shared(index, weight)])
                return (next(found) << 16).view(f32)
        raise AssertionError(f"{term} is not shared")

    def _quad(self, term: Term, first: int, bias: int = 0) -> Value:
        """Four bytes in each lane. Sums wrap, so a bias can be folded in wherever it is cheapest."""
        match term:
            case Arithmetic(operator.add, left, Constant(number)):
                return self._quad(left, first, bias + int(number))
            case Arithmetic(operator.add, left, right):
                return self._quad(left, first, bias) + self._spread(self.shared(right, first))
            case Arithmetic(operator.mul, left, Constant(number)):
                return self._quad(left, first) * number + bias
            case Bits():
                return self._join(self._layout.pieces[term, first], 0x01010101).view(i8) + bias
            case Lookup(table, index):
                if (width := table.shape[1]) == 1:
                    levels, indices = table.ravel().tolist(), self._quad(index, first)
                else:
                    levels = _grid(term).levels[first % width // 4]
                    indices = self._point(term, first // width)
                return jit.target().look_up_bytes([level + bias for level in levels], indices.view(i32)).view(i8)
            case Signed(magnitude, signs):
                bits = self.shared(signs, first - first % 8)
                if signs.width == 7 and first % 8:
                    bits |= i32(0x6996 << 7) >> ((bits ^ bits >> 4) & 15) & 128  # the parity of each nibble
                negative = (self._spread(bits) & i8([1 << first % 8 + i for i in range(4)] * self._lanes)).differs(0)
                positive = self._quad(magnitude, first, bias)
                return jit.select(negative, 2 * bias - positive, positive)
            case Trit(byte, digit):
                fraction = (self._quad(byte, first) * i8((3 ** digit[first : first + 4]).tolist() * self._lanes)).view(
                    u8
                )
                return (fraction > 85).to(i8) + (fraction > 170).to(i8) + bias
        raise AssertionError(f"{term} is no code")

    def _point(self, term: Lookup, number: int) -> Value:
        """Of a grid, as a quad of nibbles. The target decides how many are looked up at a time."""
        if term not in self._points:
            weights = range(0, len(term.index.positions), term.table.shape[1])
            indices = (self.shared(term.index, weight) for weight in weights)
            self._points[term] = [], jit.target().look_up_shorts(_grid(term).points, indices)
        found, coming = self._points[term]
        found += ((each | each << 12) & 0x0F0F0F0F for each in islice(coming, max(number + 1 - len(found), 0)))
        return found[number]

    def _spread(self, shared: Value) -> Value:
        """Each lane's lowest byte, in all four of its bytes."""
        return shared.view(i8).shuffle([byte & ~3 for byte in range(4 * self._lanes)])
