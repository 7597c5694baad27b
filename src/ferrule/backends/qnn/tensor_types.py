"""Ferrule's tensor types and QNN's, and weights in the form that QNN takes."""

import hashlib
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.qnn.target import Target
from ferrule.base.errors import Error
from ferrule.formats.decode import dequantize
from ferrule.graph.ops import Weight

Array = NDArray[Any]
BLOCK = 32


class QnnType(NamedTuple):
    name: str  # Ferrule's
    onnx: str  # the element type in a graph, from which the provider takes QNN's
    dtype: np.dtype[Any]
    bits: int = 0  # of a code, where each block of codes has a scale


TYPES = {
    row.name: row
    for row in (
        QnnType("F32", "float", np.dtype("f4")),
        QnnType("F16", "float16", np.dtype("f2")),
        QnnType("I8", "int8", np.dtype("i1")),
        QnnType("I16", "int16", np.dtype("i2")),
        QnnType("I32", "int32", np.dtype("i4")),
        QnnType("U32", "uint32", np.dtype("u4")),
        QnnType("I64", "int64", np.dtype("i8")),  # only shapes and axes, which never reach the device
        QnnType("Q4_0", "uint8", np.dtype("u1"), bits=4),
        QnnType("Q8_0", "uint8", np.dtype("u1"), bits=8),
    )
}


def onnx_type(dtype: np.dtype[Any]) -> str:
    return next(row.onnx for row in TYPES.values() if row.dtype == dtype)


def type_of(onnx: str, bits: int = 0) -> QnnType:
    """`onnx` may be as a session gives it: "tensor(float)"."""
    return next(row for row in TYPES.values() if onnx in (row.onnx, f"tensor({row.onnx})") and row.bits == bits)


def matrix_bytes(weight: Weight, target: Target) -> int:
    count = math.prod(weight.shape)
    if weight.type.name in target.block_types:
        return count * TYPES[weight.type.name].bits // 8 + count // BLOCK * 4
    return count * target.real.itemsize


def narrowed(values: Array, real: np.dtype[Any], what: str) -> Array:
    with np.errstate(over="ignore"):
        result = np.ascontiguousarray(values, real)
    if not np.isfinite(result).all():
        raise beyond_range(what, float(np.finfo(real).max))
    return result


def checksum(values: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()


def beyond_range(what: str, limit: float) -> Error:
    return Error(
        f"QNN would give wrong results here: {what} is beyond {limit:,.6g} or is not a number, "
        "and its NPU computes in F16. Run this model with --device cpu."
    )


class Held:
    """A weight that outlives its file's closing, since a graph is compiled only when its shape is first needed."""

    def __init__(self, weight: Weight) -> None:
        self.name, self.type, self.shape, self._raw = weight.name, weight.type, weight.shape, weight.raw()
        self.digest = f"{self.type.name} {self.shape} {checksum(self._raw)}"
        weight.release()

    def values(self, rows: Array | None = None) -> NDArray[np.float32]:
        return dequantize(self._raw if rows is None else self._raw[rows], self.type)

    def scales(self) -> Array:
        return self._blocks()[..., :2].copy().view(np.float16).ravel()

    def codes(self) -> Array:
        """[row, block, byte], losslessly. They are unsigned, and a byte's two are neighbours."""
        packed = self._blocks()[..., 2:]
        if TYPES[self.type.name].bits == 8:
            return packed ^ 0x80
        low, high = packed & 15, packed >> 4  # the block's first half, and its second
        return np.concatenate([half[..., 0::2] | half[..., 1::2] << 4 for half in (low, high)], axis=-1)

    def _blocks(self) -> Array:
        return self._raw.reshape(self.shape[0], -1, self.type.block_bytes)
