"""An array in which each entry is a whole vector."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule import jit
from ferrule.jit import DType, Index, Pointer, Value


@dataclass(frozen=True)
class Vectors:
    pointer: Pointer

    @staticmethod
    def new(dtype: DType, count: int) -> Vectors:
        return Vectors(jit.scratch(dtype, count * jit.target().lanes))

    def __add__(self, offset: Index) -> Vectors:
        return Vectors(self.pointer + offset * jit.target().lanes)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).pointer.load(jit.target().lanes)

    def __setitem__(self, index: Index, value: Value) -> None:
        (self + index).pointer.store(value.broadcast(jit.target().lanes))
