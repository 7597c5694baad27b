"""Typed scalars and vectors with Python's operators.

Types never change by themselves: both sides of an operator have the same type, or one is a Python number. A scalar
beside a vector is broadcast. Float arithmetic is never reordered or fused, so a kernel's text fixes its bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from ferrule.jit.tracing import builder, trace

_REALS = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}


@dataclass(frozen=True)
class DType:
    kind: str  # "i", "u" or "f"
    bits: int

    def __repr__(self) -> str:
        return f"{self.kind}{self.bits}"

    @property
    def size(self) -> int:
        return self.bits // 8

    def llvm(self, lanes: int = 1) -> Any:
        scalar = _REALS[self.bits]() if self.kind == "f" else ir.IntType(self.bits)
        return scalar if lanes == 1 else ir.VectorType(scalar, lanes)

    def suffix(self, lanes: int) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        return f"{f'v{lanes}' if lanes > 1 else ''}{'f' if self.kind == 'f' else 'i'}{self.bits}"

    def __call__(self, value: Operand | Sequence[float], lanes: int = 1) -> Value:
        """A value of this type: from a number, a number for each lane, or a value that has it already."""
        if isinstance(value, Value):
            assert value.dtype == self, f"expected {self}, got {value.dtype}"
            return value.broadcast(max(lanes, value.lanes))
        numbers = [value] * lanes if isinstance(value, int | float) else value
        scalars = [ir.Constant(self.llvm(), self._literal(number)) for number in numbers]
        return Value(scalars[0] if len(scalars) == 1 else ir.Constant(self.llvm(len(scalars)), scalars), self)

    def _literal(self, number: float) -> float:
        if self.kind == "f":
            return float(number)
        assert number == int(number), f"{number} is no {self}"
        return int(number) % (1 << self.bits)


boolean = DType("u", 1)
i8, i16, i32, i64 = (DType("i", bits) for bits in (8, 16, 32, 64))
u8, u16, u32 = (DType("u", bits) for bits in (8, 16, 32))
f16, f32, f64 = (DType("f", bits) for bits in _REALS)


def _operator(signed: str, unsigned: str = "", real: str = "", swap: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = unify(other, self) if swap else unify(self, other)
        instruction = {"i": signed, "u": unsigned or signed, "f": real}[self.dtype.kind]
        return Value(getattr(builder(), instruction)(left.ir, right.ir), self.dtype)

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = unify(self, other)
        instruction = {"i": "icmp_signed", "u": "icmp_unsigned", "f": "fcmp_ordered"}[self.dtype.kind]
        return Value(getattr(builder(), instruction)(symbol, left.ir, right.ir), boolean)

    return apply


class Value:
    """A scalar, or a vector of `lanes` scalars."""

    def __init__(self, value: Any, dtype: DType) -> None:
        self.ir = value
        self.dtype = dtype
        self.lanes: int = getattr(value.type, "count", 1)

    __add__, __radd__ = _operator("add", real="fadd"), _operator("add", real="fadd", swap=True)
    __sub__, __rsub__ = _operator("sub", real="fsub"), _operator("sub", real="fsub", swap=True)
    __mul__, __rmul__ = _operator("mul", real="fmul"), _operator("mul", real="fmul", swap=True)
    __truediv__, __rtruediv__ = _operator("", real="fdiv"), _operator("", real="fdiv", swap=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # of numbers that are not negative
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.ir), self.dtype) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.dtype.kind == "f" else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("A kernel's values are not known while it is traced: use `when` or `select`.")

    def __getitem__(self, lane: int | Value) -> Value:
        return Value(builder().extract_element(self.ir, i64(lane).ir), self.dtype)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """An LLVM intrinsic whose operands and result all have one type."""
        operands = unify(self, *others)
        name = f"llvm.{name}.{self.dtype.suffix(operands[0].lanes)}"
        return Value(trace().call(name, operands[0].ir.type, *(operand.ir for operand in operands)), self.dtype)

    def to(self, dtype: DType) -> Value:
        """The same numbers in another type. Floats are cut toward zero, and must fit."""
        source = self.dtype
        if source.kind == "f":
            name = ("fpext" if dtype.bits > source.bits else "fptrunc") if dtype.kind == "f" else "fptosi"
        elif dtype.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = "trunc" if dtype.bits < source.bits else "sext" if source.kind == "i" else "zext"
        return Value(getattr(builder(), name)(self.ir, dtype.llvm(self.lanes)), dtype)

    def view(self, dtype: DType) -> Value:
        """The same bits as another type, in as many lanes as they fill."""
        return Value(builder().bitcast(self.ir, dtype.llvm(self.lanes * self.dtype.bits // dtype.bits)), dtype)

    def broadcast(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"{self.lanes} lanes beside {lanes}"
        empty = ir.Constant(self.dtype.llvm(lanes), ir.Undefined)
        first = builder().insert_element(empty, self.ir, i32(0).ir)
        return Value(builder().shuffle_vector(first, empty, ir.Constant(i32.llvm(lanes), None)), self.dtype)

    def shuffle(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """These lanes of this vector followed by `second`."""
        if len(lanes) == 1:
            return self[lanes[0]]
        other = self if second is None else second
        return Value(builder().shuffle_vector(self.ir, other.ir, i32(list(lanes)).ir), self.dtype)


Operand: TypeAlias = Value | int | float
Index: TypeAlias = Value | int


def unify(*operands: Operand) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes = max(value.lanes for value in values)
    return [values[0].dtype(operand, lanes) for operand in operands]


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    first, second = unify(chosen, otherwise)
    lanes = max(condition.lanes, first.lanes)
    return Value(builder().select(condition.ir, first.broadcast(lanes).ir, second.broadcast(lanes).ir), first.dtype)
