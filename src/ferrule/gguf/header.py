"""Parsing one file's header. Every count and length is checked before it is used."""

from __future__ import annotations

import itertools
import math
import mmap
import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.base.errors import Error
from ferrule.formats.tensor_types import TENSOR_TYPES_BY_ID
from ferrule.gguf import layout

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_MAX_WEIGHTS = 1 << 48
_DOWNLOAD_AGAIN = "The file is cut short or damaged; download or copy it again."

_LOOKALIKES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model itself. Run `git lfs pull`, or download the file",
    rb"(\xef\xbb\xbf)?\s*<": "a web page (HTML), not a model. Download it with the direct link (/resolve/, not /blob/)",
    rb"lmgg|fmgg|tjgg|algg": "in the old GGML format, which GGUF replaced. Convert the original checkpoint instead",
    rb'(?s).{4}\0{4}\{\s*"': "a safetensors file, not GGUF. Name the folder that holds it and its config.json",
    rb"PK\x03\x04": "a zip archive or a PyTorch file, not GGUF. Name a .gguf file or a safetensors checkpoint folder",
}


@dataclass(frozen=True)
class Entry:
    """Where a tensor lies in its file."""

    name: str
    shape: tuple[int, ...]  # NumPy order
    type_id: int
    start: int
    nbytes: int


@dataclass(frozen=True)
class Header:
    version: int
    metadata: dict[str, Any]  # numbers are NumPy scalars of their stored type
    entries: list[Entry]


def parse(data: mmap.mmap) -> Header:
    if data[:4] != layout.MAGIC:
        known = (what for pattern, what in _LOOKALIKES.items() if re.match(pattern, data[:64]))
        raise Error(f"This is {next(known, f'not a GGUF file: it starts with {data[:8]!r}')}.")
    cursor = _Cursor(data, len(layout.MAGIC))
    version = cursor.integer(_U32)
    _check_version(version)
    tensor_count = cursor.count("tensors", 24, layout.MAX_TENSORS)
    metadata = {}
    for _ in range(cursor.count("keys", 13, layout.MAX_KEYS)):
        key = cursor.name("key")
        if key in metadata:
            raise Error(f"The {cursor.place} appears twice. {_DOWNLOAD_AGAIN}")
        metadata[key] = cursor.value()
    listed = [cursor.tensor() for _ in range(tensor_count)]
    return Header(version, metadata, _locate(listed, cursor.at, layout.alignment(metadata), len(data)))


def _check_version(version: int) -> None:
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise Error("The file has the other byte order (big-endian). Use a little-endian copy of the model.")
    if version == 1:
        raise Error("GGUF version 1 is obsolete. Download a current file, or convert the original checkpoint.")
    if version not in (2, 3):
        raise Error(f"GGUF version {version} is unknown; Ferrule reads 2 and 3. A later release may read it.")


_Listed = tuple[str, tuple[int, ...], int, int]  # name, shape, type id, offset


def _locate(listed: list[_Listed], header_end: int, alignment: int, file_size: int) -> list[Entry]:
    """Check that the tensors are aligned, apart and inside the file."""
    base = layout.padded(header_end, alignment)
    starts = sorted({base + offset for *_, offset in listed})
    following = dict(itertools.pairwise(starts))
    entries = []
    for name, shape, type_id, offset in listed:
        start = base + offset
        if offset % alignment:
            raise Error(f"Tensor {name!r} starts at {offset}, which is no multiple of {alignment}. {_DOWNLOAD_AGAIN}")
        if kind := TENSOR_TYPES_BY_ID.get(type_id):
            try:
                nbytes = math.prod(shape[:-1]) * kind.row_bytes(shape[-1] if shape else 1)
            except Error as error:
                raise Error(f"Tensor {name!r} is damaged: {error}") from None
        else:  # its size can only be told from the room that it has
            nbytes = max(following.get(start, file_size) - start, 0)
        entries.append(Entry(name, shape, type_id, start, nbytes))

    end, previous = base, ""
    for entry in sorted(entries, key=lambda entry: (entry.start, entry.nbytes)):
        if entry.start < end:
            raise Error(f"Tensors {previous!r} and {entry.name!r} overlap. {_DOWNLOAD_AGAIN}")
        end, previous = entry.start + entry.nbytes, entry.name
        if end > file_size:
            missing = max(other.start + other.nbytes for other in entries) - file_size
            amount = "1 byte is" if missing == 1 else f"{missing:,} bytes are"
            raise Error(f"Tensor {entry.name!r} reaches past the end: {amount} missing. {_DOWNLOAD_AGAIN}")
    return entries


class _Cursor:
    def __init__(self, data: mmap.mmap, at: int) -> None:
        self.data, self.at = data, at
        self.end = min(len(data), layout.MAX_HEADER_BYTES)
        self.place = "header"
        self.strings_left = layout.MAX_STRINGS

    def overrun(self, wanted_end: int) -> Error:
        if wanted_end <= len(self.data):
            return Error(f"The {self.place} takes the header past the limit of {layout.MAX_HEADER_BYTES:,} bytes.")
        excess = wanted_end - len(self.data)
        return Error(f"The {self.place} reaches {excess:,} bytes past the end of the file. {_DOWNLOAD_AGAIN}")

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > self.end:
            raise self.overrun(self.at)
        return self.data[start : self.at]

    def integer(self, kind: struct.Struct) -> int:
        return kind.unpack(self.take(kind.size))[0]

    def count(self, what: str, least_bytes_each: int, limit: int) -> int:
        count = self.integer(_U64)
        if count * least_bytes_each > len(self.data) - self.at:
            raise Error(f"The {self.place} claims {count:,} {what}, more than the file can hold. {_DOWNLOAD_AGAIN}")
        if count > limit:
            raise Error(f"The {self.place} claims {count:,} {what}, and the limit is {limit:,}.")
        return count

    def name(self, what: str) -> str:
        name = self.take(self.count(f"bytes for the next {what}'s name", 1, 65535)).decode(errors=layout.UNDECODABLE)
        self.place = f"{what} {name[:100]!r}"
        return name

    def string(self) -> str:
        return self.take(self.integer(_U64)).decode(errors=layout.UNDECODABLE)

    def strings(self) -> list[str]:
        count = self.count("strings", 8, self.strings_left)
        self.strings_left -= count
        strings: list[str] = []
        while len(strings) < count:
            # Going one by one for a while bounds the time lost where the quick way gets nowhere.
            strings += [self.string() for _ in range(min(count - len(strings), 256))]
            if len(strings) < count:
                strings += self.short_strings(count - len(strings))
        return strings

    def short_strings(self, most: int) -> list[str]:
        """The next strings at once, for as long as only their lengths look like numbers below 256. Maybe none."""
        chunk = bytearray(self.data[self.at : min(self.at + (1 << 17), self.end)])
        words = np.ndarray(max(len(chunk) - 7, 0), np.uint64, chunk, strides=(1,))  # one at every byte
        starts = np.flatnonzero(words < 256)[: most + 1]
        if not len(starts) or starts[0]:
            return []
        chained = np.diff(starts) == words[starts[:-1]] + 8
        count = np.append(chained, False).argmin()
        words[starts[:count]] = 1  # no string holds this word, or it would have broken the chain
        self.at += int(starts[count])
        return chunk[: starts[count]].decode(errors=layout.UNDECODABLE).split(_U64.pack(1).decode())[1:]

    def value(self) -> Any:
        type_id = self.integer(_U32)
        if is_array := type_id == layout.ARRAY:
            type_id = self.integer(_U32)
        if type_id == layout.STRING:
            return self.strings() if is_array else self.string()
        if type_id == layout.ARRAY:
            raise Error(f"The {self.place} holds nested arrays, which neither Ferrule nor llama.cpp reads.")
        if type_id not in layout.NUMBER_TYPES:
            raise Error(f"The {self.place} has the unknown value type {type_id}. {_DOWNLOAD_AGAIN}")
        dtype = layout.NUMBER_TYPES[type_id]
        count = self.count("numbers", dtype.itemsize, layout.MAX_HEADER_BYTES) if is_array else 1
        stored = np.frombuffer(self.take(count * dtype.itemsize), np.uint8 if dtype == np.bool_ else dtype)
        numbers = stored.astype(dtype)
        return numbers if is_array else numbers[0]

    def tensor(self) -> _Listed:
        name = self.name("tensor")
        rank = self.integer(_U32)
        if rank > layout.MAX_DIMENSIONS:
            raise Error(f"The {self.place} has {rank} dimensions, and GGUF allows {layout.MAX_DIMENSIONS}.")
        *sizes, type_id, offset = struct.unpack(f"<{rank}QIQ", self.take(8 * rank + 12))
        shape = tuple(reversed(sizes))
        if math.prod(size for size in shape if size) > _MAX_WEIGHTS:
            raise Error(f"The {self.place} has the impossible shape {shape}. {_DOWNLOAD_AGAIN}")
        return name, shape, type_id, offset
