"""Weights that no file holds as they are: constants, parts of a matrix, and others that are computed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.formats.decode import dequantize
from ferrule.formats.tensor_types import TENSOR_TYPES, TensorType
from ferrule.graph.ops import Weight

Array = NDArray[Any]
F32 = TENSOR_TYPES["F32"]


@dataclass(frozen=True, eq=False)
class Derived:
    """A weight that is computed from stored ones when a back end asks for it."""

    name: str
    shape: tuple[int, ...]
    compute: Callable[[], Array]  # the numbers in `type`; or, if that is quantized, its bytes
    type: TensorType = F32
    source: Weight | None = None

    def raw(self) -> NDArray[np.uint8]:
        dtype = np.uint8 if self.type.quantized else self.type.dtype
        return np.ascontiguousarray(self.compute(), dtype).view(np.uint8).reshape(*self.shape[:-1], -1)

    def release(self) -> None:
        if self.source:
            self.source.release()


def decoded(weight: Weight) -> NDArray[np.float32]:
    return dequantize(weight.raw(), weight.type).reshape(weight.shape)


def constant(values: Array) -> Weight:
    return Derived("a constant", values.shape, lambda: values)


@dataclass(frozen=True, eq=False)
class RowRange:
    source: Weight
    rows: slice
    name: str
    shape: tuple[int, ...]
    type: TensorType

    def raw(self) -> NDArray[np.uint8]:
        return self.source.raw()[..., self.rows, :]

    def release(self) -> None:
        self.source.release()


def row_range(matrix: Weight, rows: slice | None) -> Weight:
    """Of a matrix, or of each expert's."""
    if rows is None:
        return matrix
    return RowRange(
        matrix, rows, matrix.name, (*matrix.shape[:-2], rows.stop - rows.start, matrix.shape[-1]), matrix.type
    )
