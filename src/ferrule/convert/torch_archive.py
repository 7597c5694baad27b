"""Reading what `torch.save` wrote, without torch. Its pickle may build tensors and dictionaries, and nothing else."""

import io
import math
import pickle
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.models.lazy import LazyTensor

_MOST_PICKLE_BYTES = 64 << 20
_STORAGES = {
    f"{name}Storage": np.dtype(dtype)
    for name, dtype in {
        "Double": "<f8",
        "Float": "<f4",
        "Half": "<f2",
        "BFloat16": ml_dtypes.bfloat16,
        "Long": "<i8",
        "Int": "<i4",
        "Short": "<i2",
        "Char": "i1",
        "Byte": "u1",
        "Bool": "?",
    }.items()
}
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    pickle.UnpicklingError,
    EOFError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
)


class _Storage(NamedTuple):
    kind: str
    key: str


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _Tensor(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return name
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only tensors are read")

    def persistent_load(self, identity: Any) -> _Storage:
        return _Storage(identity[1], identity[2])


def read_archive(path: Path) -> dict[str, LazyTensor]:
    try:
        with zipfile.ZipFile(path) as archive:
            [index] = (entry for entry in archive.infolist() if entry.filename.partition("/")[2] == "data.pkl")
            folder = index.filename.partition("/")[0]
            if index.file_size > _MOST_PICKLE_BYTES:
                raise ValueError(f"its index is over {_MOST_PICKLE_BYTES >> 20} MiB")
            if f"{folder}/byteorder" in archive.namelist() and archive.read(f"{folder}/byteorder") != b"little":
                raise ValueError("it has the other byte order")
            tensors = _TensorsOnly(io.BytesIO(archive.read(index))).load()
            if not all(isinstance(name, str) and isinstance(tensor, _Tensor) for name, tensor in tensors.items()):
                raise ValueError("it holds more than named tensors")
            return {
                name: _lazy(path, archive.getinfo(f"{folder}/data/{t.storage.key}"), t) for name, t in tensors.items()
            }
    except _DAMAGE as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> Error:
    return Error(
        f"{path} cannot be read as a PyTorch state dictionary ({error}). If it is cut short or a Git LFS pointer, "
        "download it again; if it is from before PyTorch 1.6, save it again as model.safetensors."
    )


def _lazy(path: Path, entry: zipfile.ZipInfo, tensor: _Tensor) -> LazyTensor:
    dtype, shape, strides = _STORAGES[tensor.storage.kind], tensor.shape or (1,), tensor.strides or (1,)

    def extent(shape: tuple[int, ...]) -> int:
        return (
            1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) if all(shape) else 0
        )

    if not all(type(number) is int and number >= 0 for number in (tensor.offset, *shape, *strides)):
        raise ValueError("a tensor has an impossible shape")
    if max(tensor.offset + extent(shape), math.prod(shape)) * dtype.itemsize > entry.file_size:
        raise ValueError("a tensor is larger than its data")
    if entry.compress_type != zipfile.ZIP_STORED or entry.header_offset + entry.file_size > path.stat().st_size:
        raise ValueError("its data is compressed or missing")

    def read(start: int, stop: int) -> NDArray[Any]:
        wanted = (stop - start, *shape[1:])
        try:
            with zipfile.ZipFile(path) as archive, archive.open(entry.filename) as data:
                data.seek((tensor.offset + start * strides[0]) * dtype.itemsize)
                content = data.read(extent(wanted) * dtype.itemsize)
            return np.ndarray(wanted, dtype, content, strides=[stride * dtype.itemsize for stride in strides]).copy()
        except _DAMAGE as error:
            raise _unreadable(path, error) from None

    return LazyTensor(tuple(shape), read)
