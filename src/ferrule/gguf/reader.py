"""Opening a GGUF file, or a set of shards, as one model."""

from __future__ import annotations

import contextlib
import mmap
import os
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import numpy as np

from ferrule.base.errors import Error
from ferrule.base.files import Stamp
from ferrule.gguf import header, layout
from ferrule.gguf.tensor import Tensor

Scalar = TypeVar("Scalar", int, float, str, bool)
Default = TypeVar("Default")
_REQUIRED: Any = object()
_KIND_NAMES = {int: "an integer", float: "a number", str: "text", bool: "true or false"}


class Keys:
    """Metadata, read with its types checked. Errors name `path`."""

    path: Path
    metadata: dict[str, Any]

    @overload
    def value(self, key: str, kind: type[Scalar]) -> Scalar: ...

    @overload
    def value(self, key: str, kind: type[Scalar], default: Default) -> Scalar | Default: ...

    def value(self, key: str, kind: type[Any], default: Any = _REQUIRED) -> Any:
        """The value of `key`, checked to be of that kind. An integer counts as a float."""
        if key not in self.metadata:
            if default is _REQUIRED:
                raise Error(f"{self.path} lacks the key {key}. Add it with `ferrule edit`, or convert the model again.")
            return default
        value = self.metadata[key]
        if type(value) is kind or (kind is float and type(value) is int):
            return kind(value)
        found = "an array" if isinstance(value, list | np.ndarray) else f"{value!r:.60}"
        raise Error(f"{self.path}: {key} must be {_KIND_NAMES[kind]}, not {found}.")


class File(Keys):
    """A validated, memory-mapped model. Tensors are read from the disk only as they are used."""

    def __init__(self, path: Path) -> None:
        self.path = path  # of the first shard
        self.paths = [path]  # of every shard
        self.stamps: list[Stamp] = []  # likewise, as they were opened
        self.tensors: dict[str, Tensor] = {}
        self._mappings: list[mmap.mmap] = []
        try:
            first = self._add(path)
            self.version = first.version
            self.typed_metadata = first.metadata  # numbers keep their stored types, for writing them again
            self.metadata = {
                key: value.item() if isinstance(value, np.generic) else value for key, value in first.metadata.items()
            }
            if (count := self.value(layout.SHARD_COUNT, int, 1)) > 1:  # llama.cpp leaves 0 in merged files
                self._add_other_shards(count)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"File({str(self.path)!r})"

    def close(self) -> None:
        for mapping in self._mappings:
            with contextlib.suppress(BufferError):  # views from `raw` keep their mapping for as long as they live
                mapping.close()

    def _add(self, path: Path) -> header.Header:
        try:
            mapping, stamp = _map(path)
            self._mappings.append(mapping)
            self.stamps.append(stamp)
            parsed = header.parse(mapping)
            for entry in parsed.entries:
                if entry.name in self.tensors:
                    raise Error(f"Tensor {entry.name!r} appears twice in the model.")
                self.tensors[entry.name] = Tensor(entry, path, mapping)
        except Error as error:
            raise Error(f"{path}: {error}") from None
        except OSError as error:
            raise Error(f"{path}: {error.strerror}.") from error
        return parsed

    def _add_other_shards(self, count: int) -> None:
        number = self.value(layout.SHARD_NUMBER, int) + 1
        if not 1 <= number <= count <= layout.MAX_SHARDS:
            raise Error(f"{self.path} is damaged: it claims to be shard {number} of {count}.")
        named = layout.SHARD_NAME.fullmatch(str(self.path))
        self.paths = layout.shard_paths(Path(named["stem"]) if named else self.path.with_suffix(""), count)
        if self.path != self.paths[number - 1]:
            raise Error(
                f"{self.path} is shard {number} of {count}, and shards are found by name. "
                f"Name them {self.paths[0].name} to {self.paths[-1].name}."
            )
        if number > 1:
            raise Error(f"{self.path} is shard {number} of {count}. Name the first one: {self.paths[0]}")
        if missing := [path for path in self.paths if not path.exists()]:
            others = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
            raise Error(f"Shard {missing[0]} is missing{others}. Put all {count} shards in one folder, by those names.")
        expected = self.value(layout.SHARD_TENSORS, int)
        for index, path in enumerate(self.paths[1:], 1):
            stated = self._add(path).metadata
            wanted = zip(layout.SHARD_KEYS, (index, count, expected), strict=True)
            if not all(np.array_equal(stated.get(key, -1), value) for key, value in wanted):
                raise Error(f"{path} is not shard {index + 1} of the model in {self.path}. Download it again.")
        if len(self.tensors) != expected:
            raise Error(f"The shards of {self.path} hold {len(self.tensors)} tensors of {expected}. Fetch them again.")


def _map(path: Path) -> tuple[mmap.mmap, Stamp]:
    if not path.is_file():
        raise Error("This is not a regular file. Name a .gguf file." if path.exists() else "The file does not exist.")
    with path.open("rb") as file:
        if not (stamp := Stamp.of(path, os.fstat(file.fileno()))).size:
            raise Error("The file is empty. Download or copy it again.")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), stamp


def open(path: str | os.PathLike[str]) -> File:
    """Open a GGUF file, or the first of its shards."""
    return File(Path(path))
