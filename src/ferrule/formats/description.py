"""What a block format is: a record of named fields, and how each weight is read from them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ferrule.formats.terms import Bits, Constant, Indices, Real, Term


@dataclass(frozen=True)
class Integers:
    """The type of a field: `u8[16]` is sixteen unsigned bytes."""

    width: int
    signed: bool = False
    count: int = 1

    def __getitem__(self, count: int) -> Integers:
        return replace(self, count=count)


u8, i8, u16, i16, u32 = Integers(8), Integers(8, signed=True), Integers(16), Integers(16, signed=True), Integers(32)


@dataclass(frozen=True)
class Field:
    kind: Integers
    first_bit: int
    weights: int

    def __getitem__(self, index: int | Indices) -> Bits:
        return self._read(np.asarray(index) * self.kind.width, self.kind.width, self.kind.signed)

    def bits(self, index: Indices, *, width: int, run: int = 1) -> Bits:
        """Value number `index` of those packed `width` bits each.

        Values go to the lowest bits of `run` bytes in turn, then to the next bits of the same bytes, and so on.
        """
        layer, byte = np.divmod(index, run)
        group, layer = np.divmod(layer, 8 // width)
        return self._read((group * run + byte) * 8 + layer * width, width)

    @property
    def real(self) -> Term:
        """The field as one F16 or F32."""
        return Real(self[0])

    def _read(self, start: Indices, width: int, signed: bool = False) -> Bits:
        assert start.max() + width <= self.kind.width * self.kind.count, "read beyond the field"
        return Bits(self.first_bit + np.broadcast_to(start, self.weights)[:, None] + np.arange(width), signed)


class Block:
    """One block's fields, by name."""

    def __init__(self, fields: dict[str, Field]) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> Field:
        return self._fields[name]


@dataclass(frozen=True)
class Weight:
    """weight = scale * subscale * code - offset * suboffset.

    `scale` and `offset` are floats. The others are integers, kept apart so that kernels can stay in integers.
    """

    code: Term  # fits an int8
    scale: Term
    subscale: Term = field(default_factory=lambda: Constant(1))
    offset: Term | None = None
    suboffset: Term = field(default_factory=lambda: Constant(1))

    @property
    def leaves(self) -> tuple[Bits, ...]:
        terms = (self.code, self.scale, self.subscale, self.offset, self.suboffset)
        return tuple(leaf for term in terms if term for leaf in term.leaves)


@dataclass(frozen=True, eq=False)
class BlockFormat:
    weights: int
    fields: dict[str, Integers]
    describe: Callable[[Block, Indices], Weight]

    @property
    def size(self) -> int:
        """Bytes a block."""
        return sum(kind.width * kind.count for kind in self.fields.values()) // 8

    @cached_property
    def weight(self) -> Weight:
        fields, first_bit = {}, 0
        for name, kind in self.fields.items():
            fields[name] = Field(kind, first_bit, self.weights)
            first_bit += kind.width * kind.count
        return self.describe(Block(fields), np.arange(self.weights))

    def run(self, *terms: Term) -> int:
        """How many neighbouring weights share the values of all these terms."""
        return math.gcd(self.weights, *(leaf.run for term in terms for leaf in term.leaves))

    def decode(self, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
        """[blocks, bytes] -> [blocks, weights]."""

        def value(term: Term) -> NDArray[np.float32]:
            return term.evaluate(blocks).astype(np.float32, copy=False)

        weight = self.weight
        with np.errstate(invalid="ignore", over="ignore"):  # a stored scale may be infinite
            result = value(weight.scale) * value(weight.subscale) * value(weight.code)
            if weight.offset:
                result -= value(weight.offset) * value(weight.suboffset)
        return result


def block_format(weights: int, **fields: Integers) -> Callable[[Callable[[Block, Indices], Weight]], BlockFormat]:
    """Describe a format by its fields, in stored order, and a function of a block and the weights' indices."""
    return lambda describe: BlockFormat(weights, fields, describe)
