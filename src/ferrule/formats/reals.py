"""Reading and writing the plain float types inside a kernel."""

import numpy as np

from ferrule import jit
from ferrule.formats.tensor_types import TENSOR_TYPES, TensorType
from ferrule.jit import Index, Pointer, Value, f32, i32, u8, u16, u32

F32, F16, BF16, F8_E4M3 = (TENSOR_TYPES[name] for name in ("F32", "F16", "BF16", "F8_E4M3"))
REAL_TYPES = {F32: f32, F16: u16, BF16: u16, F8_E4M3: u8}  # and what a kernel holds each as


def real_type(dtype: np.dtype[np.generic]) -> TensorType | None:
    return next((kind for kind in REAL_TYPES if kind.storage == dtype), None)


def widen(stored: Value, kind: TensorType) -> Value:
    """To f32."""
    if kind is F16:
        return jit.target().from_half(stored)
    if kind is BF16:
        return (stored.to(u32) << 16).view(f32)
    if kind is F8_E4M3:
        # Moved into a half's places it is 256 times too small, and its one NaN is an ordinary number.
        bits = stored.to(u16)
        half = jit.select((bits & 127).equals(127), 0x7E00, (bits & 127) << 7 | (bits & 128) << 8)
        return jit.target().from_half(half) * 256.0
    return stored


def narrow(x: Value, kind: TensorType) -> Value:
    """From f32 to F32, F16 or BF16: to the nearest, ties to even."""
    if kind is F16:
        return jit.target().to_half(x)
    if kind is BF16:
        bits = x.view(i32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(u16)
    assert kind is F32
    return x


def load_reals(base: Pointer, kind: TensorType, offset: Index, count: Index | None = None) -> Value:
    """One vector of f32 from element `offset` on."""
    return widen((base.cast(REAL_TYPES[kind]) + offset).load(jit.target().lanes, count), kind)


def is_finite(x: Value) -> Value:
    return abs(x) < float("inf")
