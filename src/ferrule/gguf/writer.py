"""Writing GGUF files a piece at a time, to the stricter of the specification and llama.cpp."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.base.files import atomic_write
from ferrule.base.progress import progress_bar
from ferrule.formats.tensor_types import TENSOR_TYPES, TensorType, tensor_type
from ferrule.gguf import layout
from ferrule.gguf.tensor import Tensor

_MAX_NAME_BYTES = 63
_PIECE_BYTES = 1 << 24
_TYPE_IDS = {dtype: type_id for type_id, dtype in layout.NUMBER_TYPES.items()}
_PLAIN_TENSOR_TYPES = {kind.storage: kind for kind in TENSOR_TYPES.values() if not kind.quantized}


@dataclass(frozen=True)
class TensorData:
    """A tensor to write. `pieces` is called when its turn comes, and yields its stored bytes in order."""

    shape: tuple[int, ...]
    type: TensorType
    pieces: Callable[[], Iterable[NDArray[Any]]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.type.row_bytes(self.shape[-1] if self.shape else 1)

    @staticmethod
    def stored(raw: NDArray[np.uint8], type: str | TensorType) -> TensorData:
        """Bytes that are already of that type, [..., bytes a row], as `quantize` returns them."""
        kind = tensor_type(type)
        return TensorData((*raw.shape[:-1], raw.shape[-1] // kind.block_bytes * kind.block_size), kind, lambda: [raw])

    @staticmethod
    def of(tensor: Writable) -> TensorData:
        if isinstance(tensor, TensorData):
            return tensor
        if isinstance(tensor, Tensor):
            return TensorData(tensor.shape, tensor.type, lambda: _copied(tensor))
        if tensor.dtype not in _PLAIN_TENSOR_TYPES:
            raise Error(f"GGUF has no tensor type for {tensor.dtype}. For quantized bytes, use TensorData.stored.")
        return TensorData(tensor.shape, _PLAIN_TENSOR_TYPES[tensor.dtype], lambda: [tensor])


Writable = TensorData | Tensor | NDArray[Any]


def _copied(tensor: Tensor) -> Iterator[NDArray[np.uint8]]:
    raw = tensor.raw().reshape(-1)
    for start in range(0, len(raw), _PIECE_BYTES):
        yield raw[start : start + _PIECE_BYTES]
        tensor.release()


def write(
    path: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Writable],
    *,
    inputs: Iterable[Path] = (),
    progress: str | None = None,
) -> None:
    """Write one file, which takes its name only once it is whole.

    NumPy values keep their type; a Python int becomes uint32 where it fits, and a float becomes float32.
    `path` may not be one of `inputs`, nor the file of any tensor. `progress` labels a bar on standard error.
    """
    _write_files([_Output(Path(path), _unsharded(metadata), tensors)], inputs, progress)


def write_shards(
    stem: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Writable],
    *,
    max_bytes: int | None = None,
    max_tensors: int | None = None,
    inputs: Iterable[Path] = (),
    progress: str | None = None,
) -> list[Path]:
    """Write STEM-00001-of-0000N.gguf and the rest, all or none. Only a lone tensor takes a shard past `max_bytes`."""
    metadata = _unsharded(metadata)
    common = {key: metadata[key] for key in [layout.ALIGNMENT] if key in metadata}

    def shard_metadata(index: int, count: int) -> dict[str, Any]:
        values = np.uint16(index), np.uint16(count), np.int32(len(tensors))
        return (common if index else metadata) | dict(zip(layout.SHARD_KEYS, values, strict=True))

    def overhead(index: int) -> int:
        return len(_Output(Path(), shard_metadata(index, 0), {}).header) + alignment

    alignment = layout.alignment(metadata)
    groups: list[dict[str, Writable]] = [{}]
    size = overhead(0)
    for name, tensor in tensors.items():
        data = TensorData.of(tensor)
        needed = len(_entry(name, data, 0)) + layout.padded(data.nbytes, alignment)
        if len(groups[-1]) == max_tensors or (groups[-1] and max_bytes and size + needed > max_bytes):
            groups.append({})
            size = overhead(1)
        groups[-1][name] = tensor
        size += needed
    if len(groups) > layout.MAX_SHARDS:
        raise Error(f"That would make {len(groups):,} shards, and GGUF allows {layout.MAX_SHARDS:,}.")
    paths = layout.shard_paths(Path(stem), len(groups))
    outputs = [_Output(path, shard_metadata(index, len(paths)), groups[index]) for index, path in enumerate(paths)]
    _write_files(outputs, inputs, progress)
    return paths


def written_size(metadata: Mapping[str, Any], tensors: Mapping[str, Writable]) -> int:
    """Of the file that `write` would make."""
    return _Output(Path(), _unsharded(metadata), tensors).size


def _unsharded(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key not in layout.SHARD_KEYS}


class _Output:
    """One file, laid out and checked before a byte is written."""

    def __init__(self, path: Path, metadata: dict[str, Any], tensors: Mapping[str, Writable]) -> None:
        self.path = path
        self.inputs = {tensor.path for tensor in tensors.values() if isinstance(tensor, Tensor)}
        self.tensors = {name: TensorData.of(tensor) for name, tensor in tensors.items()}
        self.alignment = layout.alignment(metadata)
        if layout.ALIGNMENT in metadata:
            metadata = metadata | {layout.ALIGNMENT: np.uint32(self.alignment)}  # llama.cpp takes no other type
        parts = [layout.MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
        parts += [_pair(key, value) for key, value in metadata.items()]
        offset = 0
        for name, tensor in self.tensors.items():
            parts.append(_entry(name, tensor, offset))
            offset += layout.padded(tensor.nbytes, self.alignment)
        self.header = b"".join(parts)
        self.size = layout.padded(len(self.header), self.alignment) + offset

    def write(self, file: BinaryIO, advance: Callable[[int], None]) -> None:
        def pad() -> None:
            advance(file.write(bytes(-file.tell() % self.alignment)))

        advance(file.write(self.header))
        pad()
        for name, tensor in self.tensors.items():
            start = file.tell()
            for piece in tensor.pieces():
                advance(file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data))
            if (written := file.tell() - start) != tensor.nbytes:
                raise Error(f"Tensor {name!r} came as {written:,} bytes; its shape and type need {tensor.nbytes:,}.")
            pad()
        file.flush()


def _write_files(outputs: Sequence[_Output], inputs: Iterable[Path], progress: str | None) -> None:
    sources = set(inputs).union(*(output.inputs for output in outputs))
    path, total = outputs[0].path, sum(output.size for output in outputs)
    try:
        for output in outputs:
            check_destination(output.path, sources)
        # Some network and FUSE file systems report no room at all, whatever they have.
        if 0 < (free := shutil.disk_usage(path.parent).free) < total:
            raise Error(f"{path} needs {total:,} bytes, and its disk has {free:,} free.")
        with contextlib.ExitStack() as stack:
            advance = stack.enter_context(progress_bar(progress, total)) if progress else lambda done: None
            for output in outputs:
                output.write(stack.enter_context(atomic_write(output.path)), advance)
    except OSError as error:
        raise Error(f"{path} was not written: {error.strerror or error}.") from error


def check_destination(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path that cannot take a new file, or where one would destroy an input."""
    if not path.parent.is_dir():
        raise Error(f"The folder {path.parent} does not exist. Create it first.")
    if path.exists() and not path.is_file():
        raise Error(f"{path} is not a regular file. Name a file to write, such as model.gguf.")
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise Error(f"The output {path} is also an input. Choose another name.")


def _string(text: str) -> bytes:
    encoded = text.encode(errors=layout.UNDECODABLE)
    return len(encoded).to_bytes(8, "little") + encoded


def _pair(key: str, value: Any) -> bytes:
    if not key:
        raise Error("A key cannot be empty.")
    try:
        return _string(key) + _value(value)
    except (ValueError, OverflowError, FloatingPointError) as error:
        raise Error(f"The value of {key!r} cannot be stored: {error}.") from None


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", layout.STRING) + _string(value)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", layout.ARRAY, layout.STRING, len(value)) + b"".join(map(_string, value))
    numbers = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else _narrowed(np.asarray(value))
    if numbers.ndim > 1 or numbers.dtype not in _TYPE_IDS:
        raise ValueError("GGUF holds text, truth values, numbers of up to 64 bits and flat lists of one of those")
    type_id = _TYPE_IDS[numbers.dtype]
    lead = struct.pack("<IIQ", layout.ARRAY, type_id, len(numbers)) if numbers.ndim else struct.pack("<I", type_id)
    return lead + numbers.tobytes()


def _narrowed(numbers: NDArray[Any]) -> NDArray[Any]:
    """Python's numbers in the types that llama.cpp expects: uint32 alone, int32 in lists, and float32."""
    if numbers.dtype.kind == "f":
        with np.errstate(over="raise"):
            return numbers.astype(np.float32)
    if numbers.dtype.kind == "i":
        for dtype in (np.int32,) if numbers.ndim else (np.uint32, np.int32):
            if np.array_equal(narrow := numbers.astype(dtype), numbers):
                return narrow
    return numbers


def _entry(name: str, tensor: TensorData, offset: int) -> bytes:
    stored_name, rank = _string(name), len(tensor.shape)
    if not 0 < len(stored_name) - 8 <= _MAX_NAME_BYTES:
        raise Error(f"The tensor name {name!r} must have 1 to {_MAX_NAME_BYTES} bytes.")
    if rank > layout.MAX_DIMENSIONS:
        raise Error(f"Tensor {name!r} has {rank} dimensions, and GGUF allows {layout.MAX_DIMENSIONS}.")
    return stored_name + struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), tensor.type.id, offset)
