"""The panels of a model that is larger than free memory. They are written to the cache once, and mapped."""

import contextlib
import hashlib
import mmap
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.base.files import Stamp, atomic_write, home
from ferrule.base.progress import progress_bar
from ferrule.jit import toolchain

_SPARE_DISK = 1 << 30


class NoRoomOnDisk(Error):
    pass


def mapped_panels(
    sources: Sequence[Stamp], layout: str, size: int, parts: Callable[[], Iterable[NDArray[np.uint8]]]
) -> NDArray[np.uint8]:
    """`parts` gives all `size` bytes in order. They are made again if the sources, `layout` or Ferrule have changed."""
    from filelock import FileLock

    key = hashlib.sha256(toolchain() + ascii((sources, layout)).encode()).digest()
    path = home() / "panels" / hashlib.sha256(ascii([each.path for each in sources]).encode()).hexdigest()[:32]
    try:
        while not (mapping := _mapping(path, size, key)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.parent / "lock"):
                if not _mapping(path, size, key):
                    _make_room(path, size)
                    with atomic_write(path) as file, progress_bar("Preparing the weights", size) as advance:
                        for part in parts():
                            advance(file.write(part.data))
                        assert file.tell() == size
                        file.write(key)
    except OSError as error:
        raise _refusal(size, f"{path.parent} cannot take them: {error.strerror}") from error
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as used
    return np.frombuffer(mapping, np.uint8)


def _mapping(path: Path, size: int, key: bytes) -> mmap.mmap | None:
    """The key follows the panels."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(size)
        if file.read(len(key) + 1) == key:
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    return None


def _make_room(path: Path, size: int) -> None:
    """If the disk is too full, the panels of other models go, the longest unused first."""
    for stale in (path, *path.parent.glob(".*.partial")):  # with the lock held, nobody is writing one
        stale.unlink(missing_ok=True)
    others = sorted(path.parent.glob("[0-9a-f]" * 32), key=lambda other: other.stat().st_mtime)
    lacking = size + _SPARE_DISK - shutil.disk_usage(path.parent).free
    if lacking > sum(other.stat().st_size for other in others):
        raise _refusal(size, f"the disk of {path.parent} lacks {lacking / 1e9:.1f} GB to keep them")
    while lacking > 0:
        lacking -= others[0].stat().st_size
        others.pop(0).unlink()


def _refusal(size: int, reason: str) -> Error:
    return NoRoomOnDisk(
        f"The model's weights take {size / 1e9:.1f} GB, more than the free memory, and {reason}. "
        "Set FERRULE_HOME to a folder with room, close other programs, or use a smaller file type."
    )
