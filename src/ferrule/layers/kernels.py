"""Convolution kernels as the matrices that multiply their windows.

A file holds a kernel as that matrix, which can be quantized, or in PyTorch's three dimensions, perhaps reversed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.formats.decode import dequantize
from ferrule.formats.tensor_types import TENSOR_TYPES, TensorType
from ferrule.graph.ops import Weight
from ferrule.layers.weights import Weights

Array = NDArray[Any]
_F32 = TENSOR_TYPES["F32"]


@dataclass(frozen=True, eq=False)
class Derived:
    """A weight that is computed from stored ones when a back end asks for it."""

    name: str
    shape: tuple[int, ...]
    compute: Callable[[], Array]  # the numbers in `type`; or, if that is quantized, its bytes
    type: TensorType = _F32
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


def as_matrix(
    weights: Weights, name: str, shape: tuple[int, int], torch_shape: tuple[int, ...], arrange: Callable[[Array], Array]
) -> Weight:
    """`arrange` takes a tensor in `torch_shape` to the matrix's order."""
    stored = weights.find(name)
    if stored.shape == shape:
        return weights.matrix(name, stored)
    if stored.shape not in (torch_shape, torch_shape[::-1]):
        raise weights.misfit(name, f"the metadata calls for {shape}")

    def compute() -> Array:
        values = decoded(stored) if stored.type.quantized else stored.raw().view(stored.type.dtype)
        return arrange(values if stored.shape == torch_shape else values.T)

    return weights.matrix(
        name, Derived(stored.name, shape, compute, _F32 if stored.type.quantized else stored.type, stored)
    )


def kernel_matrix(weights: Weights, layer: str, out: int, given: int, taps: int = 1) -> Weight:
    """[out, tap, given]."""
    return as_matrix(weights, f"{layer}.weight", (out, taps * given), (out, given, taps), lambda k: k.swapaxes(1, 2))


def transposed_kernel_matrix(weights: Weights, layer: str, out: int, given: int, stride: int) -> Weight:
    """[phase, out, tap, given]: from the step before and this one, a stride of new steps."""

    def arrange(kernel: Array) -> Array:
        return kernel.reshape(given, out, 2, stride)[:, :, ::-1].transpose(3, 1, 2, 0)

    return as_matrix(weights, f"{layer}.weight", (stride * out, 2 * given), (given, out, 2 * stride), arrange)
