"""A checkpoint's tensors, and ways to rearrange them that read nothing yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.formats.decode import dequantize
from ferrule.formats.tensor_types import TENSOR_TYPES, TensorType


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read a slice at a time, so that converting takes little memory."""

    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]  # start and stop on the first axis -> those entries, in any float type

    @staticmethod
    def of(array: NDArray[Any]) -> LazyTensor:
        return LazyTensor(array.shape, lambda start, stop: array[start:stop])

    def take(self, order: NDArray[np.int64]) -> LazyTensor:
        """The entries of the first axis in another order. Neighbours should stay near each other."""

        def read(start: int, stop: int) -> NDArray[Any]:
            wanted = order[start:stop]
            return self.read(int(wanted.min()), int(wanted.max()) + 1)[wanted - wanted.min()]

        return LazyTensor((len(order), *self.shape[1:]), read)

    def take_columns(self, order: NDArray[np.int64]) -> LazyTensor:
        return self.map(lambda entries: entries[..., order], (*self.shape[1:-1], len(order)))

    def map(
        self, function: Callable[[NDArray[Any]], NDArray[Any]], entry_shape: tuple[int, ...] | None = None
    ) -> LazyTensor:
        """`function` takes some entries of the first axis, and may give each another shape."""
        shape = self.shape if entry_shape is None else (self.shape[0], *entry_shape)
        return LazyTensor(shape, lambda start, stop: function(self.read(start, stop)).reshape(-1, *shape[1:]))

    def transposed(self) -> LazyTensor:
        """The last two axes change places."""
        if len(self.shape) > 2:
            return self.map(lambda entries: entries.swapaxes(-1, -2), (*self.shape[1:-2], *self.shape[:-3:-1]))
        return LazyTensor(self.shape[::-1], lambda start, stop: self.read(0, self.shape[0]).T[start:stop])

    def expert_rows(self, rows: slice) -> LazyTensor:
        """Of [expert, row, ...]."""
        return self.map(lambda entries: entries[:, rows], (len(range(self.shape[1])[rows]), *self.shape[2:]))

    @staticmethod
    def stacked(parts: Sequence[LazyTensor]) -> LazyTensor:
        def read(start: int, stop: int) -> NDArray[Any]:
            return np.stack([part.read(0, part.shape[0]) for part in parts[start:stop]])

        return LazyTensor((len(parts), *parts[0].shape), read)


@dataclass(frozen=True)
class Packed(LazyTensor):
    """One that its checkpoint holds in a block format, which is worth keeping as it is."""

    type: TensorType
    stored: LazyTensor  # [..., bytes a row]

    @staticmethod
    def holding(stored: LazyTensor, kind: TensorType) -> Packed:
        shape = *stored.shape[:-1], stored.shape[-1] // kind.block_bytes * kind.block_size
        return Packed(shape, lambda start, stop: dequantize(stored.read(start, stop), kind), kind, stored)

    def expert_rows(self, rows: slice) -> LazyTensor:
        return Packed.holding(self.stored.expert_rows(rows), self.type)


Tensors = dict[str, LazyTensor]


@dataclass(frozen=True, eq=False)
class Planned:
    """A checkpoint's tensor as a weight in F32, so that a model can be built on it before anything is converted."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]
    type: TensorType = TENSOR_TYPES["F32"]

    def raw(self) -> NDArray[np.uint8]:
        return self.read(0, self.shape[0]).astype(np.float32).view(np.uint8)

    def release(self) -> None:
        """Nothing is held."""
