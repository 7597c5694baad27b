"""Instruction sets: each is a vector width and a few primitives.

Byte products work on *quads*: vectors of i32 whose lanes each hold four bytes.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from ferrule.base.errors import Error, unknown_name
from ferrule.jit import tiles
from ferrule.jit.memory import table
from ferrule.jit.tracing import trace
from ferrule.jit.values import DType, Value, f16, f32, i8, i16, i32, select, u8, u16

LARGEST_BYTE = 127  # rounded activations never reach -128
WIDEST_VECTOR = 16  # of any target, in lanes


def _intrinsic(name: str, result: DType, *operands: Value) -> Value:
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
    has_tiles = False
    pages_at_once = 1  # that a thread should stream from

    def __repr__(self) -> str:
        return self.name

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

    def wants_unsigned(self, span: int) -> bool:
        """Whether codes whose extremes are `span` apart should be shifted to start at zero before a ByteDot."""
        return False

    def byte_dot(self, start: Value, largest: int, unsigned: bool) -> ByteDot:
        return _PairedByteDot(self, start, largest, unsigned)

    def byte_pairs(self, codes: Value, activations: Value, unsigned: bool) -> Value:
        """i16: the sums of two neighbouring byte products."""
        a, b = codes.view(i16), activations.view(i16)
        return (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8)

    def add_short_pairs(self, total: Value, a: Value, b: Value) -> Value:
        """total + the sum of the products of the two i16 in each lane."""
        return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)

    def relax(self) -> None:
        """One turn of a spinning wait."""
        architecture = llvm.get_process_triple().partition("-")[0]
        if architecture == "x86_64":
            trace().call("llvm.x86.sse2.pause", ir.VoidType())
        elif architecture in ("aarch64", "arm64"):
            trace().call("llvm.aarch64.isb", ir.VoidType(), i32(15).ir)


class ByteDot:
    """An exact running sum, in each lane, of codes times activations."""

    def add(self, codes: Value, activations: Value) -> None:
        raise NotImplementedError

    def total(self) -> Value:
        raise NotImplementedError


class _PairedByteDot(ByteDot):
    """Sums in 16 bits for as long as the codes' range rules out an overflow."""

    def __init__(self, target: Target, start: Value, largest: int, unsigned: bool) -> None:
        self._target, self._wide, self._unsigned = target, start, unsigned
        self._room = 32767 // (2 * largest * LARGEST_BYTE)
        self._narrow: list[Value] = []  # the running sum after each addition

    def add(self, codes: Value, activations: Value) -> None:
        pairs = self._target.byte_pairs(codes, activations, self._unsigned)
        self._narrow.append(self._narrow[-1] + pairs if self._narrow else pairs)
        if len(self._narrow) == self._room:
            self.total()

    def total(self) -> Value:
        if self._narrow:
            ones = i32(0x10001, self._wide.lanes)
            self._wide = self._target.add_short_pairs(self._wide, self._narrow[-1].view(i32), ones)
            self._narrow.clear()
        return self._wide


class _FusedByteDot(ByteDot):
    def __init__(self, start: Value) -> None:
        self._sum = start

    def add(self, codes: Value, activations: Value) -> None:
        self._sum = _intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * codes.lanes}", i32, self._sum, codes, activations)

    def total(self) -> Value:
        return self._sum


class Avx2(Target):
    name = "avx2"
    processor = "x86-64-v3"
    features: tuple[str, ...] = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
    lanes = 8
    _byte_shuffle = "llvm.x86.avx2.pshuf.b"

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return a.intrinsic("fma", b, c)

    def from_half(self, bits: Value) -> Value:
        return bits.view(f16).to(f32)

    def to_half(self, x: Value) -> Value:
        return x.to(f16).view(u16)

    def look_up_bytes(self, entries: Sequence[int], quads: Value) -> Value:
        return _intrinsic(self._byte_shuffle, i8, i8(list(entries) * (self.lanes // 4)), quads.view(i8)).view(i32)

    def wants_unsigned(self, span: int) -> bool:
        return 2 * span * LARGEST_BYTE <= 32767  # beyond that, the sum of a pair saturates

    def byte_pairs(self, codes: Value, activations: Value, unsigned: bool) -> Value:
        a, b = codes.view(i8), activations.view(i8)
        if not unsigned:
            a, b = abs(a), _intrinsic("llvm.x86.avx2.psign.b", i8, b, a)
        return _intrinsic("llvm.x86.avx2.pmadd.ub.sw", i16, a, b)

    def add_short_pairs(self, total: Value, a: Value, b: Value) -> Value:
        return total + _intrinsic("llvm.x86.avx2.pmadd.wd", i32, a.view(i16), b.view(i16))


class Avx2Vnni(Avx2):
    name = "avx2-vnni"
    features: tuple[str, ...] = (*Avx2.features, "avxvnni")
    tuning = ("fast-dpwssd",)

    def wants_unsigned(self, span: int) -> bool:
        return True

    def byte_dot(self, start: Value, largest: int, unsigned: bool) -> ByteDot:
        return _FusedByteDot(start)

    def add_short_pairs(self, total: Value, a: Value, b: Value) -> Value:
        return _intrinsic(f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}", i32, total, a, b)


class Avx512(Avx2Vnni):
    name = "avx512"
    processor = "x86-64-v4"
    features: tuple[str, ...] = (
        *Avx2.features,
        "avx512f",
        "avx512bw",
        "avx512cd",
        "avx512dq",
        "avx512vl",
        "avx512vnni",
    )
    lanes = 16
    registers = 32
    _byte_shuffle = "llvm.x86.avx512.pshuf.b.512"


class Amx(Avx512):
    name = "amx"
    features: tuple[str, ...] = (*Avx512.features, "amx-tile", "amx-int8")
    has_tiles = True
    pages_at_once = 8


TARGETS = {target.name: target for target in (Amx(), Avx512(), Avx2Vnni(), Avx2(), Target())}  # best first


@cache
def available_targets() -> tuple[Target, ...]:
    """Those that this processor runs, best first."""
    try:
        present = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system
        present = {}
    capable = (target for target in TARGETS.values() if all(present.get(name) for name in target.features))
    return tuple(target for target in capable if not target.has_tiles or tiles.permitted())


def default_target() -> Target:
    """The best for this processor, or the one that FERRULE_CPU_TARGET names."""
    name = os.environ.get("FERRULE_CPU_TARGET", "").strip().lower()
    if not name:
        return available_targets()[0]
    if name not in TARGETS:
        raise unknown_name("FERRULE_CPU_TARGET", name, TARGETS)
    if TARGETS[name] not in available_targets():
        usable = ", ".join(target.name for target in available_targets())
        raise Error(f"FERRULE_CPU_TARGET asks for {name}, which this processor lacks. It runs: {usable}.")
    return TARGETS[name]
