"""The store's versioned JSON files, and the lock under which they are changed."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ferrule.base.files import atomic_write, home

_VERSION = 1
_PATHS = ("files", "adapters")


def read(path: Path) -> dict[str, Any] | None:
    """A record, with its lists of files as paths. One that is damaged, or of a later version, counts as none."""
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
        record = json.loads(path.read_bytes())
        if record["version"] == _VERSION and record["files"] and isinstance(record.get("name", ""), str):
            return record | {key: [home() / name for name in record.get(key, ())] for key in _PATHS}
    return None


def write(path: Path, **fields: Any) -> None:
    listed = {key: list(_portable(value)) if key in _PATHS else value for key, value in fields.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps({"version": _VERSION, **listed}).encode())


def _portable(paths: Iterable[Path]) -> Iterator[str]:
    """Paths inside the home folder are kept relative to it, so that it can be moved."""
    base = home().absolute()
    for path in map(Path.absolute, paths):
        yield (path.relative_to(base) if path.is_relative_to(base) else path).as_posix()


def files_of(path: Path) -> list[Path]:
    record = read(path) if path.suffix == ".json" else None
    return [file.absolute() for key in _PATHS for file in record[key]] if record else []


def in_use() -> set[Path]:
    """Every file that some name leads to."""
    paths = *home().glob("names/*/*/*.json"), *home().glob("models/*.json")
    return {file for path in paths for file in files_of(path)}


def locked() -> contextlib.AbstractContextManager[object]:
    """Keeps other threads and processes from deleting a file while it is being given a name. Never held for long."""
    import filelock

    home().mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(home() / "store.lock")
