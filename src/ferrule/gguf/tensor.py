"""A tensor in a mapped file."""

import contextlib
import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.formats.decode import dequantize
from ferrule.formats.tensor_types import TENSOR_TYPES_BY_ID, WITHDRAWN_TENSOR_TYPES, TensorType
from ferrule.gguf.header import Entry


class Tensor:
    def __init__(self, entry: Entry, path: Path, mapping: mmap.mmap) -> None:
        self.name = entry.name
        self.shape = entry.shape  # NumPy order: rows are last
        self.type_id = entry.type_id
        self.nbytes = entry.nbytes
        self.path = path  # of the shard that holds it
        self.offset = entry.start  # from the start of that file
        self._mapping = mapping

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {self.type_name})"

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    @property
    def type_name(self) -> str:
        """The type in words, also where it cannot be read."""
        if kind := TENSOR_TYPES_BY_ID.get(self.type_id):
            return kind.name
        name = WITHDRAWN_TENSOR_TYPES.get(self.type_id)
        return f"{name} (withdrawn)" if name else f"unknown ({self.type_id})"

    @property
    def type(self) -> TensorType:
        if kind := TENSOR_TYPES_BY_ID.get(self.type_id):
            return kind
        if name := WITHDRAWN_TENSOR_TYPES.get(self.type_id):
            successor = "IQ4_NL" if name.startswith("IQ4_NL") else "Q4_0"
            problem = f"the withdrawn type {name} ({self.type_id}). Use the model's {successor} file"
        else:
            problem = f"the unknown type {self.type_id}, from a fork of llama.cpp or a later release. Use another file"
        raise Error(f"{self.path}: Tensor {self.name!r} has {problem}, or convert the original checkpoint.")

    def raw(self) -> NDArray[np.uint8]:
        """The stored bytes, [..., bytes a row]: a read-only view of the file that stays valid after it is closed."""
        row_bytes = self.type.row_bytes(self.shape[-1] if self.shape else 1)
        if self._mapping.closed:
            raise Error(f"{self.path} is closed. Read tensor {self.name!r} inside the `with` block.")
        return np.frombuffer(self._mapping, np.uint8, self.nbytes, self.offset).reshape(*self.shape[:-1], row_bytes)

    def numpy(self) -> NDArray[Any]:
        """A new array: float32, unless the tensor holds integers or F64."""
        storage = self.type.storage
        if isinstance(storage, np.dtype) and (storage.kind == "i" or storage == np.float64):
            return self.raw().view(storage).reshape(self.shape).copy()
        return dequantize(self.raw(), self.type).reshape(self.shape)

    def release(self) -> None:
        """Drop the tensor's pages from this process's resident memory. They are read again if they are needed."""
        if self.nbytes and hasattr(mmap, "MADV_DONTNEED") and not self._mapping.closed:  # Windows trims by itself
            spare = self.offset % mmap.PAGESIZE
            with contextlib.suppress(OSError):  # locked pages stay
                self._mapping.madvise(mmap.MADV_DONTNEED, self.offset - spare, self.nbytes + spare)
