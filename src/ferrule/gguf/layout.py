"""What the reader and the writer agree on: value types, alignment, limits and the names of shards."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.base.errors import Error

MAGIC = b"GGUF"
STRING, ARRAY = 8, 9
NUMBER_TYPES: dict[int, np.dtype[Any]] = {
    number: np.dtype(code)
    for number, code in zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True)  # as in `struct`
}
# Some vocabularies hold bytes that are not UTF-8. They survive a rewrite as lone surrogates.
UNDECODABLE = "surrogateescape"

ALIGNMENT = "general.alignment"
SHARD_NUMBER, SHARD_COUNT, SHARD_TENSORS = SHARD_KEYS = "split.no", "split.count", "split.tensors.count"

MAX_DIMENSIONS = 4
MAX_HEADER_BYTES = 1 << 28
MAX_KEYS = 1 << 16
MAX_STRINGS = 1 << 22  # in all arrays together
MAX_TENSORS = 1 << 18
MAX_ALIGNMENT = 1 << 24
MAX_SHARDS = (1 << 16) - 1

SHARD_NAME = re.compile(r"(?s)(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")


def alignment(metadata: Mapping[str, Any]) -> int:
    value = metadata.get(ALIGNMENT, 32)
    if not isinstance(value, int | np.integer) or not 0 < value <= MAX_ALIGNMENT or int(value).bit_count() != 1:
        raise Error(f"{ALIGNMENT} must be a power of two up to {MAX_ALIGNMENT}, not {value!s:.40}.")
    return int(value)


def padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def shard_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def shard_paths(stem: Path, count: int) -> list[Path]:
    return [Path(name) for name in shard_names(str(stem), count)]
