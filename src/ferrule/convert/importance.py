"""llama.cpp's importance matrices: for each matrix, the mean square of each of its inputs on some text."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ferrule import gguf
from ferrule.base.errors import Error
from ferrule.gguf.layout import MAGIC, MAX_TENSORS

_REMEDY = "Make one for this model with `ferrule imatrix`."
_MAX_NAME_BYTES = 1024


@dataclass(frozen=True)
class Importance:
    path: Path
    columns: dict[str, NDArray[np.float32]]  # by tensor name; flat, one expert after another


def read_importance(path: Path) -> Importance:
    """Read either of llama-imatrix's formats: GGUF, or the older one."""
    if not path.is_file():
        raise Error(f"The importance matrix {path} does not exist.")
    with path.open("rb") as file:
        is_gguf = file.read(len(MAGIC)) == MAGIC
    with np.errstate(all="ignore"):  # the result is checked below
        columns = _from_gguf(path) if is_gguf else _from_legacy(path)
    if not columns:
        raise Error(f"{path} is not an importance matrix, or is cut short. {_REMEDY}")
    for name, values in columns.items():
        if not (np.isfinite(values) & (values >= 0)).all():
            raise Error(f"{path} has negative, infinite or NaN importance for {name!r}. {_REMEDY}")
    return Importance(path, columns)


def _from_gguf(path: Path) -> dict[str, NDArray[np.float32]]:
    columns = {}
    with gguf.open(path) as file:
        for stored_name, sums in file.tensors.items():
            if (name := stored_name.removesuffix(".in_sum2")) == stored_name:
                continue
            stored_counts = file.tensors.get(f"{name}.counts")
            if not stored_counts or not stored_counts.size or sums.size % stored_counts.size:
                raise Error(f"{path} lacks counts to go with the sums of {name!r}. {_REMEDY}")
            counts = stored_counts.numpy().reshape(-1, 1)
            means = sums.numpy().reshape(len(counts), sums.size // len(counts)) / counts
            # An expert that the text never reached counts all its inputs alike.
            columns[name] = np.where(counts == 0, 1, means).astype(np.float32).reshape(-1)
    return columns


def _from_legacy(path: Path) -> dict[str, NDArray[np.float32]]:
    """A count of entries, each a name, a count of calls and an array of sums. Empty for any other file."""
    columns, size = {}, path.stat().st_size
    with path.open("rb") as file:

        def integer(most: int) -> int:
            (value,) = struct.unpack("<I", file.read(4))
            if value > most:
                raise struct.error
            return value

        try:
            for _ in range(integer(MAX_TENSORS)):
                name = file.read(integer(_MAX_NAME_BYTES)).decode(errors="replace")
                calls = integer(2**31 - 1)
                sums = np.frombuffer(file.read(4 * integer((size - file.tell() - 4) // 4)), np.float32)
                columns[name] = sums / np.float32(calls or 1)
        except struct.error:
            return {}
    return columns
