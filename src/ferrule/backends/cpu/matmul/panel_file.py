"""The panels of a model that is larger than free memory. They are written to the cache once, and mapped."""

import contextlib
import hashlib
import mmap
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.base.files import atomic_write, home
from ferrule.base.progress import progress_bar
from ferrule.jit import toolchain

_SPARE_DISK = 1 << 30


def mapped_panels(
    sources: Sequence[Path], layout: str, size: int, parts: Callable[[], Iterable[NDArray[np.uint8]]]
) -> NDArray[np.uint8]:
    """`parts` gives all `size` bytes in order. They are made again if the sources, `layout` or Ferrule have changed."""
    from filelock import FileLock

    states = [(state.st_size, state.st_mtime_ns, state.st_ino) for state in map(Path.stat, sources)]
    key = hashlib.sha256(toolchain() + ascii((states, layout)).encode()).digest()
    path = home() / "panels" / hashlib.sha256(ascii([each.resolve() for each in sources]).encode()).hexdigest()[:32]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / "lock"):
            if not _ends_with(path, size, key):
                _make_room(path, size)
                with atomic_write(path) as file, progress_bar("Preparing the weights", size) as advance:
                    for part in parts():
                        advance(file.write(part.data))
                    file.write(key)
            path.touch()
            with path.open("rb") as file:
                return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        raise _refusal(size, f"{path.parent} cannot take them: {error.strerror}") from error


def _ends_with(path: Path, size: int, key: bytes) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(size)
        return file.read(len(key) + 1) == key
    return False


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
    return Error(
        f"The model's weights take {size / 1e9:.1f} GB, more than the free memory, and {reason}. "
        "Set FERRULE_HOME to a folder with room, close other programs, or use a smaller file type."
    )
