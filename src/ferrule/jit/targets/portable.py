"""What an instruction set supplies, and how plain LLVM vectors do each of those things.

Byte products work on *quads*: vectors of i32 whose lanes each hold four bytes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ferrule.jit.control import loop
from ferrule.jit.memory import Pointer, scratch, table
from ferrule.jit.tracing import trace
from ferrule.jit.values import DType, Value, f16, f32, i16, i32, i64, select, u8, u16, u32

LARGEST_BYTE = 127  # rounded activations never reach -128
WIDEST_VECTOR = 16  # of any target, in lanes


def intrinsic(name: str, result: DType, *operands: Value) -> Value:
    """Call an intrinsic that fills as many bits as its first operand."""
    lanes = operands[0].lanes * operands[0].dtype.bits // result.bits
    return Value(trace().call(name, result.llvm(lanes), *(operand.ir for operand in operands)), result)


class Target:
    """Plain LLVM vectors: runs anywhere, and is what the others fall back on."""

    name = "generic"
    processor = ""
    features: tuple[str, ...] = ()
    tuning: tuple[str, ...] = ()
    lanes = 4  # of 32 bits
    registers = 16
    has_byte_dot = False  # without one, `byte_pairs` is much cheaper than `add_byte_products`
    has_short_pairs = True  # whether `add_short_pairs` is as cheap as a multiplication
    has_bfloat_pairs = False
    has_tiles = False
    prefetches_for_one_use = False  # whether that is as quick as a prefetch that stays in the caches
    pages_at_once = 1  # that a thread should stream from

    def __repr__(self) -> str:
        return self.name

    def runs_here(self) -> bool:
        return True

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return a * b + c

    def from_half(self, bits: Value) -> Value:
        """u16 -> f32. Written out, since LLVM would call a helper that the process may lack."""
        wide = bits.to(i32)
        magnitude = (wide & 0x7FFF) << 13
        normal = magnitude + select(magnitude >= 0x7C00 << 13, i32(224 << 23), 112 << 23)
        subnormal = ((wide & 0x3FF).to(f32) * 2.0**-24).view(i32)
        return (select(magnitude < 1 << 23, subnormal, normal) | (wide & 0x8000) << 16).view(f32)

    def to_half(self, x: Value) -> Value:
        """f32 -> u16, to the nearest, ties to even."""
        magnitude = abs(x).view(i32)
        normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
        subnormal = (abs(x) + 0.5).view(i32) - f32(0.5).view(i32)  # the sum's lowest bit is worth 2^-24
        beyond = select(magnitude > 255 << 23, i32(0x7E00), 0x7C00)
        half = select(magnitude >= 143 << 23, beyond, select(magnitude < 113 << 23, subnormal, normal))
        return (half | x.view(i32) >> 16 & 0x8000).to(u16)

    def look_up_bytes(self, entries: Sequence[int], quads: Value) -> Value:
        """Replace each byte, from 0 to 15, by that one of the entries."""
        stored = table(np.array(entries).astype(np.uint8))
        return stored.gather(quads.view(u8).to(i32)).view(i32)

    def look_up_shorts(self, entries: NDArray[np.uint16], indices: Iterable[Value]) -> Iterator[Value]:
        """For each vector of i32 in turn, those of the entries, as u32.

        Scalar loads through memory are as quick as the best processors' gathers, and thrice as quick as the others'.
        """
        stored, vectors = table(entries), list(indices)
        if len(vectors) == 1:  # alone, it would wait for its own stores
            yield table(entries.astype(np.uint32)).gather(vectors[0])
            return
        words, starts = scratch(u32, count := len(vectors) * self.lanes), range(0, count, self.lanes)
        for start, each in zip(starts, vectors, strict=True):
            (words + start).store(each.view(u32))
        with loop(count, step=(step := math.gcd(count, 32))) as first:
            for place in (words + first + offset for offset in range(step)):
                place[0] = stored[place[0].to(i64)].to(u32)
        yield from ((words + start).load(self.lanes) for start in starts)

    def wants_unsigned(self, span: int) -> bool:
        """Whether codes whose extremes are `span` apart should be shifted to start at zero to be multiplied."""
        return False

    def broadcasts(self, start: Pointer, count: int) -> Iterator[Value]:
        """So many words from memory, each in every lane."""
        return (start[index].broadcast(self.lanes) for index in range(count))

    def add_byte_products(self, total: Value, codes: Value, activations: Value, unsigned: bool) -> Value:
        """total + the sum of the products of the four bytes in each lane."""
        pairs = self.byte_pairs(codes, activations, unsigned).view(i32)
        return self.add_short_pairs(total, pairs, i32(0x10001, self.lanes))

    def byte_pairs(self, codes: Value, activations: Value, unsigned: bool) -> Value:
        """i16: the sums of two neighbouring byte products."""
        a, b = codes.view(i16), activations.view(i16)
        return (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8)

    def add_short_pairs(self, total: Value, a: Value, b: Value) -> Value:
        """total + the sum of the products of the two i16 in each lane."""
        return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)

    def add_bfloat_pairs(self, a: Value, b: Value, total: Value) -> Value:
        """total + the sum of the products of the two bfloat16 in each lane, if `has_bfloat_pairs`."""
        raise NotImplementedError

    def relax(self) -> None:
        """One turn of a spinning wait."""
        architecture = llvm.get_process_triple().partition("-")[0]
        if architecture == "x86_64":
            trace().call("llvm.x86.sse2.pause", ir.VoidType())
        elif architecture in ("aarch64", "arm64"):
            trace().call("llvm.aarch64.isb", ir.VoidType(), i32(15).ir)


class NativeFloats(Target):
    """Has instructions for a fused multiply-add and for halves."""

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return a.intrinsic("fma", b, c)

    def from_half(self, bits: Value) -> Value:
        return bits.view(f16).to(f32)

    def to_half(self, x: Value) -> Value:
        return x.to(f16).view(u16)
