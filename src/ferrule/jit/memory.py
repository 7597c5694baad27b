"""Pointers. Offsets count elements and are 64 bits wide; nothing has to be aligned."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ferrule.jit.tracing import POINTER, builder, trace
from ferrule.jit.values import DType, Index, Operand, Value, f32, i32, i64, u8

CACHE_LINE = 64
SCRATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Pointer:
    ir: Any
    dtype: DType

    @staticmethod
    def at(address: Value, dtype: DType) -> Pointer:
        return Pointer(builder().inttoptr(address.ir, POINTER), dtype)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.ir, i64.llvm()), i64)

    def cast(self, dtype: DType) -> Pointer:
        return Pointer(self.ir, dtype)

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        return Pointer(builder().gep(self.ir, [i64(offset).ir], source_etype=self.dtype.llvm()), self.dtype)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load(1)

    def __setitem__(self, offset: Index, value: Operand) -> None:
        (self + offset).store(self.dtype(value))

    def load(self, lanes: int, count: Index | None = None) -> Value:
        """A vector. Lanes from `count` on are zero, and their memory is not touched."""
        kind = self.dtype.llvm(lanes)
        if (mask := _first_lanes(lanes, count)) is None:
            return Value(builder().load(self.ir, typ=kind, align=1), self.dtype)
        name = f"llvm.masked.load.{self.dtype.suffix(lanes)}.p0"
        return Value(trace().call(name, kind, self.ir, i32(1).ir, mask.ir, ir.Constant(kind, None)), self.dtype)

    def store(self, value: Value, count: Index | None = None) -> None:
        """Store all lanes, or the first `count`."""
        assert value.dtype == self.dtype, f"storing {value.dtype} as {self.dtype}"
        if (mask := _first_lanes(value.lanes, count)) is None:
            builder().store(value.ir, self.ir, align=1)
        elif isinstance(count, int) and count == 1:  # LLVM would store a narrowed lane at its former width
            self.store(value[0])
        else:
            name = f"llvm.masked.store.{self.dtype.suffix(value.lanes)}.p0"
            trace().call(name, ir.VoidType(), value.ir, self.ir, i32(1).ir, mask.ir)

    def gather(self, offsets: Value, dtype: DType | None = None) -> Value:
        """For each lane, the value that starts at its offset."""
        dtype, lanes = dtype or self.dtype, offsets.lanes
        addresses = builder().gep(self.ir, [offsets.ir], source_etype=self.dtype.llvm())
        addresses.type = ir.VectorType(POINTER, lanes)  # llvmlite takes every result of this instruction for a scalar
        name, kind = f"llvm.masked.gather.{dtype.suffix(lanes)}.v{lanes}p0", dtype.llvm(lanes)
        every_lane = ir.Constant(ir.VectorType(ir.IntType(1), lanes), 1)
        return Value(trace().call(name, kind, addresses, i32(1).ir, every_lane, ir.Constant(kind, None)), dtype)

    def prefetch(self, level: int = 1) -> None:
        """Start loading this line into the cache of that level, or with 0, for one use. Any address is harmless."""
        trace().call("llvm.prefetch.p0", ir.VoidType(), self.ir, i32(0).ir, i32(-level % 4).ir, i32(1).ir)

    # Atomics, all sequentially consistent

    def atomic_load(self) -> Value:
        return Value(builder().load_atomic(self.ir, "seq_cst", self.dtype.size, typ=self.dtype.llvm()), self.dtype)

    def atomic_add(self, amount: Index) -> Value:
        """Returns the value before."""
        return Value(builder().atomic_rmw("add", self.ir, self.dtype(amount).ir, "seq_cst"), self.dtype)

    def exchange(self, value: Index) -> Value:
        return Value(builder().atomic_rmw("xchg", self.ir, self.dtype(value).ir, "seq_cst"), self.dtype)

    def replace(self, expected: Value, value: Value) -> Value:
        """Store `value` if `expected` is still there, and tell whether it was."""
        outcome = builder().cmpxchg(self.ir, expected.ir, value.ir, "seq_cst")
        return Value(builder().extract_value(outcome, 0), self.dtype).equals(expected)


# For the annotations of a kernel's parameters
Bytes = Annotated[Pointer, u8]
Ints = Annotated[Pointer, i32]
Floats = Annotated[Pointer, f32]
Longs = Annotated[Pointer, i64]
Rest = Annotated[Pointer, i64, "rest"]  # all the remaining arguments, however many


def _first_lanes(lanes: int, count: Index | None) -> Value | None:
    if count is None or (isinstance(count, int) and count >= lanes):
        return None
    return i32(list(range(lanes))) < (count if isinstance(count, int) else count.to(i32))


def scratch(dtype: DType, count: int) -> Pointer:
    """Memory of the thread's own, for the length of one call. It holds whatever was there before."""
    current = trace()
    start = current.scratch_used
    current.scratch_used += -(-count * dtype.size // CACHE_LINE) * CACHE_LINE
    if current.scratch_used > SCRATCH_BYTES:
        raise MemoryError("the kernel needs more scratch memory than a thread has")
    return Pointer(current.entry.gep(current.function.args[2], [i64(start).ir], source_etype=u8.llvm()), dtype)


def table(values: NDArray[Any]) -> Pointer:
    """A constant array, stored with the kernel."""
    current, content = trace(), np.ascontiguousarray(values).tobytes()
    if content not in current.tables:
        kind = ir.ArrayType(u8.llvm(), len(content))
        stored = ir.GlobalVariable(current.module, kind, f"table{len(current.tables)}")
        stored.initializer, stored.align = ir.Constant(kind, bytearray(content)), CACHE_LINE
        stored.global_constant, stored.linkage, stored.type = True, "private", POINTER
        current.tables[content] = stored
    return Pointer(current.tables[content], DType(values.dtype.kind, 8 * values.itemsize))
