"""Where Ferrule keeps things, and writes that never leave half a file."""

import contextlib
import functools
import hashlib
import json
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import platformdirs

from ferrule.base.errors import Error

UNUSED_SECONDS = 30 * 24 * 3600  # after which an entry of a cache may go
_KEY = re.compile(r"(?a)[\w.-]*[0-9a-f]{32}")


class Stamp(NamedTuple):
    """Tells a file from what takes its place later."""

    path: Path
    size: int
    modified: int
    inode: int

    @staticmethod
    def of(path: Path, state: os.stat_result) -> "Stamp":
        return Stamp(path.resolve(), state.st_size, state.st_mtime_ns, state.st_ino)


def home() -> Path:
    """The folder of everything that Ferrule stores. It may not exist yet."""
    chosen = os.environ.get("FERRULE_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("ferrule", appauthor=False)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(content, dict):
        raise Error(f"{path} must hold a JSON object. Download it again.")
    return content


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write to a temporary file that takes the name `path` only once it is whole and on disk."""
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def taking_turns(lock_file: Path, activity: str) -> Iterator[None]:
    """For one process at a time. Another says what it is waiting for."""
    import filelock

    lock = filelock.FileLock(lock_file)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        print(f"Waiting for another process that is {activity}.", file=sys.stderr)
        held = lock.acquire()
    with held:
        yield


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes that `make` returns, kept on disk under `key`, a file name that ends in a hex digest.

    A cache only saves time: a damaged entry is made again, and a folder that cannot be written is done without.
    """
    path = home() / kind / key
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _checksum(key, content := stored[32:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return content
    content = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _trim(path.parent)
        with atomic_write(path) as file:
            file.write(_checksum(key, content) + content)
    return content


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


@functools.cache  # once in a process
def _trim(folder: Path) -> None:
    """Delete the entries that have long gone unused. The checksum tells them from anything else in the folder."""
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if _KEY.fullmatch(path.name) and time.time() - path.stat().st_mtime > UNUSED_SECONDS:
                stored = path.read_bytes()
                if stored[:32] == _checksum(path.name, stored[32:]):
                    path.unlink()
