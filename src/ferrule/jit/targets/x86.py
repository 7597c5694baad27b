"""The instruction sets of x86-64."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ferrule.jit import tiles
from ferrule.jit.memory import table
from ferrule.jit.targets.portable import LARGEST_BYTE, NativeFloats, intrinsic
from ferrule.jit.tracing import builder
from ferrule.jit.values import Value, f32, i8, i16, i32, select, u16, u32


class _Bfloat(ir.HalfType):  # type: ignore[misc]
    """llvmlite has no name for it."""

    def __str__(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(object.__new__(_Bfloat), 32)


class Avx2(NativeFloats):
    name = "avx2"
    processor = "x86-64-v3"
    features: tuple[str, ...] = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
    lanes = 8
    _byte_shuffle = "llvm.x86.avx2.pshuf.b"

    def runs_here(self) -> bool:
        try:
            present = llvm.get_host_cpu_features()
        except RuntimeError:  # LLVM cannot list them on every system
            return False
        return all(present.get(name) for name in self.features) and (not self.has_tiles or tiles.permitted())

    def look_up_bytes(self, entries: Sequence[int], quads: Value) -> Value:
        return intrinsic(self._byte_shuffle, i8, i8(list(entries) * (self.lanes // 4)), quads.view(i8)).view(i32)

    def wants_unsigned(self, span: int) -> bool:
        return 2 * span * LARGEST_BYTE <= 32767  # beyond that, the sum of a pair saturates

    def byte_pairs(self, codes: Value, activations: Value, unsigned: bool) -> Value:
        a, b = codes.view(i8), activations.view(i8)
        if not unsigned:
            a, b = abs(a), intrinsic("llvm.x86.avx2.psign.b", i8, b, a)
        return intrinsic("llvm.x86.avx2.pmadd.ub.sw", i16, a, b)

    def add_short_pairs(self, total: Value, a: Value, b: Value) -> Value:
        return total + intrinsic("llvm.x86.avx2.pmadd.wd", i32, a.view(i16), b.view(i16))


class Avx2Vnni(Avx2):
    name = "avx2-vnni"
    features: tuple[str, ...] = (*Avx2.features, "avxvnni")
    tuning = ("fast-dpwssd",)
    has_byte_dot = True

    def wants_unsigned(self, span: int) -> bool:
        return True

    def add_byte_products(self, total: Value, codes: Value, activations: Value, unsigned: bool) -> Value:
        return intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", i32, total, codes, activations)

    def add_short_pairs(self, total: Value, a: Value, b: Value) -> Value:
        return intrinsic(f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}", i32, total, a, b)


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

    def look_up_shorts(self, entries: NDArray[np.uint16], indices: Iterable[Value]) -> Iterator[Value]:
        """A permutation looks into 64 entries for two vectors at once, and the higher bits choose among the results."""
        if len(entries) > 1024:
            yield from super().look_up_shorts(entries, indices)
            return
        stored, rest = table(entries), iter(indices)

        def among(first: int, count: int, pair: Value) -> Value:
            if count == 64:
                a, b = (stored + first).load(32), (stored + first + 32).load(32)
                return intrinsic("llvm.x86.avx512.vpermi2var.hi.512", u16, a, pair, b)
            half = count // 2
            return select((pair & half).equals(0), among(first, half, pair), among(first + half, half, pair))

        for low in rest:
            found = among(0, len(entries), (low | next(rest, i32(0)) << 16).view(u16)).view(u32)
            yield from (found & 0xFFFF, found >> 16)


class Avx512Bf16(Avx512):
    name = "avx512-bf16"
    features: tuple[str, ...] = (*Avx512.features, "avx512bf16")
    has_bfloat_pairs = True
    prefetches_for_one_use = True  # without AMX, these are AMD's

    def add_bfloat_pairs(self, a: Value, b: Value, total: Value) -> Value:
        a, b = (Value(builder().bitcast(each.broadcast(self.lanes).ir, _BFLOATS), u16) for each in (a, b))
        return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", f32, total, a, b)


class Amx(Avx512):
    name = "amx"
    features: tuple[str, ...] = (*Avx512.features, "amx-tile", "amx-int8")
    has_tiles = True
    pages_at_once = 8
