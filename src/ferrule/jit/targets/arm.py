"""The instruction sets of 64-bit Arm."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib import import_module

from ferrule.jit.memory import Pointer
from ferrule.jit.targets.portable import NativeFloats, intrinsic
from ferrule.jit.values import Value, i8, i32


class Neon(NativeFloats):
    """With the dot product of Armv8.2, which all of Apple's chips, Snapdragon X and the Raspberry Pi 5 have."""

    name = "neon"
    features: tuple[str, ...] = ("neon", "dotprod")
    registers = 32
    has_byte_dot = True
    has_short_pairs = False

    def runs_here(self) -> bool:
        """NumPy asks the system. LLVM cannot be relied on to list an Arm processor's features."""
        return bool(import_module("numpy._core._multiarray_umath").__cpu_features__.get("ASIMDDP"))

    def look_up_bytes(self, entries: Sequence[int], quads: Value) -> Value:
        return intrinsic("llvm.aarch64.neon.tbl1.v16i8", i8, i8(entries), quads.view(i8)).view(i32)

    def broadcasts(self, start: Pointer, count: int) -> Iterator[Value]:
        """A multiplication can name one lane of a register, so one load serves four."""
        for first in range(0, count, self.lanes):
            words = (start + first).load(self.lanes)
            yield from (words.shuffle([lane] * self.lanes) for lane in range(self.lanes))

    def add_byte_products(self, total: Value, codes: Value, activations: Value, unsigned: bool) -> Value:
        return intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", i32, total, codes.view(i8), activations.view(i8))
