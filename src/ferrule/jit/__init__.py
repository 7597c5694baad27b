"""A small typed vector language, traced from Python and compiled by LLVM for the processor at hand."""

from ferrule.jit import tiles
from ferrule.jit.compiler import Kernel, kernel
from ferrule.jit.control import Variable, loop, repeat_while, vectors, when
from ferrule.jit.functions import (
    ceil_div,
    clamp,
    exp,
    fma,
    fold,
    lane_sum,
    maximum,
    minimum,
    nearest,
    nearest_integer,
    sqrt,
    transpose,
)
from ferrule.jit.memory import CACHE_LINE, Bytes, Floats, Ints, Longs, Pointer, Rest, scratch, table
from ferrule.jit.pool import Launch, Pool, Schedule, shared_pool
from ferrule.jit.targets import LARGEST_BYTE, Target, available_targets, default_target
from ferrule.jit.tracing import target
from ferrule.jit.values import DType, Index, Operand, Value, f32, i8, i16, i32, i64, select, u8, u16, u32

__all__ = [
    "CACHE_LINE",
    "LARGEST_BYTE",
    "Bytes",
    "DType",
    "Floats",
    "Index",
    "Ints",
    "Kernel",
    "Launch",
    "Longs",
    "Operand",
    "Pointer",
    "Pool",
    "Rest",
    "Schedule",
    "Target",
    "Value",
    "Variable",
    "available_targets",
    "ceil_div",
    "clamp",
    "default_target",
    "exp",
    "f32",
    "fma",
    "fold",
    "i8",
    "i16",
    "i32",
    "i64",
    "kernel",
    "lane_sum",
    "loop",
    "maximum",
    "minimum",
    "nearest",
    "nearest_integer",
    "repeat_while",
    "scratch",
    "select",
    "shared_pool",
    "sqrt",
    "table",
    "target",
    "tiles",
    "transpose",
    "u8",
    "u16",
    "u32",
    "vectors",
    "when",
]
