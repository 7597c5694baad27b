"""A format's description, evaluated over one block of a panel. Each thread follows one row."""

from __future__ import annotations

import operator
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cuda.language import Value, f16, f32, i32, tl, u8, u16, u32
from ferrule.backends.cuda.primitives import load_once, pick_bytes
from ferrule.formats.description import BlockFormat
from ferrule.formats.panels import Piece, block_layout
from ferrule.formats.tensor_types import TensorType
from ferrule.formats.terms import Arithmetic, Bits, Constant, Lookup, Real, Signed, Term, Trit

PANEL_ROWS = 32
_EACH_BYTE = 0x01010101


class Quad(NamedTuple):
    """Four neighbouring codes, each plus `bias`, as the unsigned bytes of a word."""

    word: Value
    bias: int = 0


def _as_words(term: Lookup) -> tuple[NDArray[np.uint32], int]:
    if term.table.dtype.kind == "f":
        return term.table.ravel().view(np.uint32), 0
    bias = max(-term.range[0], 0)
    return (term.table.astype(np.int32) + bias).astype(np.uint8).ravel().view(np.uint32), bias


def _lookups(term: Term) -> list[Lookup]:
    return [term] if isinstance(term, Lookup) else [each for operand in term.operands for each in _lookups(operand)]


def table_of(kind: TensorType) -> NDArray[np.uint32] | None:
    """The grid or the scales that a format looks up in memory. Sixteen levels fit in the instructions."""
    if not isinstance(kind.storage, BlockFormat):
        return None
    weight = kind.storage.weight
    large = [term for term in _lookups(weight.code) + _lookups(weight.scale) if term.table.size > 16]
    assert len(large) <= 1
    return _as_words(large[0])[0] if large else None


class PanelBlock:
    """Weights are named by their index in the block, which must be known when the kernel is traced.

    Loads are `direct` where nothing is made into tiles. For those, Triton derives its layouts from its own loads.
    """

    def __init__(
        self, kind: TensorType, start: Value, offset: int, lane: Value, table: Value | None, direct: bool
    ) -> None:
        assert isinstance(kind.storage, BlockFormat)
        weight = self._weight = kind.storage.weight
        self._layout, self._table, self._shared = block_layout(kind), table, cache(self._evaluate)
        self.run = kind.storage.run(*filter(None, (weight.scale, weight.subscale, weight.offset, weight.suboffset)))
        self._words = []  # all are asked for at once, so that memory has many to work on
        for slot in self._layout.slots:
            size = len(slot.sources) // 8
            own = start.pointer({1: u8, 2: u16, 4: u32}[size]) + lane + (offset + slot.offset * PANEL_ROWS) // size
            self._words.append(load_once(own, 8 * size) if direct else own.load(cache_modifier=".cg").to(u32))

    def codes(self, first: int) -> Quad:
        return self._quad(self._weight.code, first)

    def scale(self, index: int) -> Value:
        return self._product(self._weight.scale, self._weight.subscale, index)

    def offset(self, index: int) -> Value | None:
        return self._product(self._weight.offset, self._weight.suboffset, index) if self._weight.offset else None

    def _product(self, real: Term, whole: Term, index: int) -> Value:
        factor = whole.value if isinstance(whole, Constant) else self._shared(whole, index).to(f32)
        return self._shared(real, index) * factor

    def _join(self, pieces: list[Piece], repeat: int) -> Value:
        def placed(slot: int, shift: int, width: int, place: int) -> Value:
            moved = self._words[slot] >> shift - place if shift >= place else self._words[slot] << place - shift
            return moved & ((1 << width) - 1 << place) * repeat

        return reduce(operator.or_, (placed(*piece) for piece in pieces))

    def _looked_up(self, index: Value) -> Value:
        assert self._table
        return (self._table + index).load()

    def _evaluate(self, term: Term, index: int) -> Value:
        """A term that has one value for this weight and its neighbours, as i32 or f32."""
        match term:
            case Bits():
                value = self._join(self._layout.pieces[term, index - index % term.run], 1).view(i32)
                return value << 32 - term.width >> 32 - term.width if term.signed else value
            case Real(bits):
                value = self._shared(bits, 0)
                return value.view(f32) if bits.width == 32 else value.to(u16).view(f16).to(f32)
            case Arithmetic(operation, left, Constant(number)):
                return operation(self._shared(left, index), number)
            case Lookup(_, bits):
                return self._looked_up(self._shared(bits, index)).view(f32)
        raise AssertionError(f"{term} is not shared")

    def _quad(self, term: Term, first: int) -> Quad:
        """No byte ever carries into the next."""
        match term:
            case Arithmetic(operator.add, left, Constant(number)):
                word, bias = self._quad(left, first)
                return Quad(word, bias - int(number))
            case Arithmetic(operator.add, left, right):
                (word, bias), least = self._quad(left, first), right.range[0]
                return Quad(word + (self._shared(right, first) - least).view(u32) * _EACH_BYTE, bias - least)
            case Arithmetic(operator.mul, left, Constant(number)):
                word, bias = self._quad(left, first)
                return Quad(word * number, bias * int(number))
            case Bits():
                word = self._join(self._layout.pieces[term, first], _EACH_BYTE)
                return Quad(word ^ 128 * _EACH_BYTE, 128) if term.signed else Quad(word)
            case Lookup(table, bits):
                (words, bias), width = _as_words(term), table.shape[1]
                if width == 1:
                    return Quad(_levels(words.tolist(), self._quad(bits, first).word), bias)
                point = self._shared(bits, first - first % width)
                return Quad(self._looked_up(point * (width // 4) + first % width // 4), bias)
            case Signed(magnitude, signs):
                given = self._shared(signs, first - first % 8)
                if signs.width == 7 and first % 8:
                    given |= 0x6996 << 7 >> ((given ^ given >> 4) & 15) & 128  # the parity of each nibble
                negative = (given >> first % 8 & 15).view(u32) * 0x00204081 & _EACH_BYTE
                return Quad(((self._quad(magnitude, first).word | 128 * _EACH_BYTE) ^ negative * 255) + negative, 128)
            case Trit(byte, digit):
                word, power = self._quad(byte, first).word, 3 ** int(digit[first])
                even, odd = (((each & 0x00FF00FF) * power & 0x00FF00FF) * 3 for each in (word, word >> 8))
                return Quad(even >> 8 & 0x00030003 | odd & 0x03000300)
        raise AssertionError(f"{term} is no code")


def _levels(words: list[int], indices: Value) -> Value:
    """Each byte picks one of sixteen."""
    nibbles = pick_bytes(indices | indices >> 4, 0, 0x4420)
    low, high = (
        pick_bytes(*(tl.full((1,), word, u32) for word in words[at : at + 2]), nibbles & 0x7777) for at in (0, 2)
    )
    return pick_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210)
