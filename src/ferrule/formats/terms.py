"""The expressions that block formats are described with.

A term gives one number for each weight of a block. Index arithmetic is done in NumPy when a format is described, so
all that a term holds is where each bit comes from. NumPy evaluates terms here; back ends generate code from them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Array = NDArray[Any]
ZERO_BIT = -1


def constant_run(values: Array) -> int:
    """The longest aligned run over which `values` [weights, ...] never changes."""
    changes = np.flatnonzero((values[1:] != values[:-1]).reshape(len(values) - 1, -1).any(axis=1)) + 1
    return int(np.gcd.reduce([len(values), *changes]))


class Term:
    def evaluate(self, blocks: NDArray[np.uint8]) -> Array:
        """[blocks, bytes] -> [blocks, weights], as int32 or float32."""
        raise NotImplementedError

    @property
    def operands(self) -> tuple[Term, ...]:
        return ()

    @property
    def range(self) -> tuple[int, int]:
        """The least and the greatest value of an integer term."""
        raise NotImplementedError

    @property
    def leaves(self) -> tuple[Bits, ...]:
        """The stored integers that this term is made of, left to right."""
        return tuple(leaf for operand in self.operands for leaf in operand.leaves)

    def __add__(self, other: Term | float) -> Term:
        return Arithmetic(operator.add, self, other if isinstance(other, Term) else Constant(other))

    def __sub__(self, other: float) -> Term:
        return self + -other

    def __mul__(self, other: float) -> Term:
        return Arithmetic(operator.mul, self, Constant(other))

    def __truediv__(self, other: float) -> Term:
        return self * (1 / other)


@dataclass(frozen=True, eq=False)
class Bits(Term):
    """An integer made of stored bits."""

    positions: Indices  # [weights, width]: where in the block each bit lies, lowest first; or ZERO_BIT
    signed: bool = False

    @property
    def width(self) -> int:
        return int(self.positions.shape[1])

    @property
    def leaves(self) -> tuple[Bits, ...]:
        return (self,)

    @property
    def range(self) -> tuple[int, int]:
        lowest = -(1 << self.width - 1) if self.signed else 0
        return lowest, lowest + (1 << self.width) - 1

    @cached_property
    def run(self) -> int:
        """How many neighbouring weights share each value."""
        return constant_run(self.positions)

    def __rshift__(self, shift: int | Indices) -> Bits:
        padded = np.pad(self.positions, ((0, 0), (0, int(np.max(shift)))), constant_values=ZERO_BIT)
        return Bits(np.take_along_axis(padded, np.reshape(shift, (-1, 1)) + np.arange(self.width), axis=1))._trimmed()

    def __lshift__(self, shift: int) -> Bits:
        return Bits(np.pad(self.positions, ((0, 0), (shift, 0)), constant_values=ZERO_BIT))

    def __and__(self, mask: int) -> Bits:
        assert mask & (mask + 1) == 0, "only the low bits can be kept"
        return Bits(self.positions[:, : mask.bit_length()])

    def __or__(self, other: Bits) -> Bits:
        width = max(self.width, other.width)
        return Bits(np.maximum(self._widened(width), other._widened(width)))

    def _widened(self, width: int) -> Indices:
        return np.pad(self.positions, ((0, 0), (0, width - self.width)), constant_values=ZERO_BIT)

    def _trimmed(self) -> Bits:
        return Bits(self.positions[:, : np.flatnonzero((self.positions != ZERO_BIT).any(axis=0))[-1] + 1])

    def evaluate(self, blocks: NDArray[np.uint8]) -> Array:
        positions = self.positions[:: self.run]
        # Bits that lie together in one byte, for every weight, are fetched together.
        apart = ((np.diff(positions, axis=1) != 1) | (positions[:, 1:] % 8 == 0)).any(axis=0)
        value = np.zeros((len(blocks), len(positions)), np.int32)
        for piece in np.split(np.arange(self.width), np.flatnonzero(apart) + 1):
            byte, shift = np.divmod(positions[:, piece[0]], 8)
            bits = (blocks[:, byte] >> shift.astype(np.uint8)) & np.uint8((1 << len(piece)) - 1)
            value |= bits.astype(np.int32) << int(piece[0])
        if self.signed:
            value = value << (32 - self.width) >> (32 - self.width)
        return np.repeat(value, self.run, axis=1)


def where(condition: NDArray[np.bool_], chosen: Bits, otherwise: Bits) -> Bits:
    return Bits(np.where(condition[:, None], chosen.positions, otherwise.positions))


@dataclass(frozen=True, eq=False)
class Constant(Term):
    value: float

    @property
    def range(self) -> tuple[int, int]:
        return int(self.value), int(self.value)

    def evaluate(self, blocks: NDArray[np.uint8]) -> Array:
        return np.array([[self.value]], np.int32 if isinstance(self.value, int) else np.float32)


@dataclass(frozen=True, eq=False)
class Arithmetic(Term):
    operation: Callable[[Any, Any], Any]  # operator.add or operator.mul
    left: Term
    right: Term

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.left, self.right

    @property
    def range(self) -> tuple[int, int]:
        corners = [self.operation(a, b) for a in self.left.range for b in self.right.range]
        return min(corners), max(corners)

    def evaluate(self, blocks: NDArray[np.uint8]) -> Array:
        return np.asarray(self.operation(self.left.evaluate(blocks), self.right.evaluate(blocks)))


@dataclass(frozen=True, eq=False)
class Real(Term):
    """16 or 32 stored bits, read as an IEEE float."""

    bits: Bits

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.bits,)

    def evaluate(self, blocks: NDArray[np.uint8]) -> Array:
        size = self.bits.width // 8
        return self.bits.evaluate(blocks).astype(f"u{size}").view(f"f{size}").astype(np.float32)


@dataclass(frozen=True, eq=False)
class Lookup(Term):
    """An entry of a codebook. An entry of several values gives one each to as many neighbouring weights."""

    table: Array  # [entries, values]: int8, or float32 for scales
    index: Bits

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.index,)

    @property
    def range(self) -> tuple[int, int]:
        return int(self.table.min()), int(self.table.max())

    def evaluate(self, blocks: NDArray[np.uint8]) -> Array:
        entries = self.table[self.index.evaluate(blocks)[:, :: self.table.shape[1]]]
        return entries.reshape(len(blocks), -1).astype(np.float32 if self.table.dtype.kind == "f" else np.int32)


@dataclass(frozen=True, eq=False)
class Signed(Term):
    """`magnitude`, negated where weight i finds bit i % 8 of `signs` set. Seven sign bits imply even parity."""

    magnitude: Term
    signs: Bits

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.magnitude, self.signs

    @property
    def range(self) -> tuple[int, int]:
        return -self.magnitude.range[1], self.magnitude.range[1]

    def evaluate(self, blocks: NDArray[np.uint8]) -> Array:
        signs, magnitude = self.signs.evaluate(blocks), self.magnitude.evaluate(blocks)
        if self.signs.width == 7:
            signs |= (np.bitwise_count(signs) & 1) << 7
        return np.where(signs >> np.arange(signs.shape[1]) % 8 & 1, -magnitude, magnitude)


@dataclass(frozen=True, eq=False)
class Trit(Term):
    """A digit of the base-3 expansion of `byte` / 256."""

    byte: Bits
    digit: Indices  # [weights]: 0 is the first after the point

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.byte,)

    @property
    def range(self) -> tuple[int, int]:
        return 0, 2

    def evaluate(self, blocks: NDArray[np.uint8]) -> Array:
        return (self.byte.evaluate(blocks) * (3**self.digit).astype(np.int32) & 255) * 3 >> 8
