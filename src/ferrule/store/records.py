"""The store's versioned JSON files, and the lock under which they are changed."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

from ferrule.base.files import atomic_write, home

_VERSION = 1
_PATHS = ("files", "adapters")


def created_folder() -> Path:
    """Created models cannot be made again, so by default they lie apart from the cache, which anyone may clear."""
    base = home() if os.environ.get("FERRULE_HOME") else platformdirs.user_data_path("ferrule", appauthor=False)
    return base.absolute() / "models"


def of_created() -> list[Path]:
    return sorted(created_folder().glob("*.json"))


def _base(record: Path) -> Path:
    """Paths inside this folder are kept relative to it, so that it can be moved."""
    return record.parents[1] if record.parent == created_folder() else home()


def read(path: Path) -> dict[str, Any] | None:
    """A record, with its lists of files as paths. One that is damaged, or of a later version, counts as none."""
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
        record = json.loads(path.read_bytes())
        if record["version"] == _VERSION and record["files"] and isinstance(record.get("name", ""), str):
            return record | {key: [_base(path) / name for name in record.get(key, ())] for key in _PATHS}
    return None


def write(path: Path, **fields: Any) -> None:
    listed = {
        key: list(_portable(value, _base(path).absolute())) if key in _PATHS else value for key, value in fields.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps({"version": _VERSION, **listed}).encode())


def _portable(paths: Iterable[Path], base: Path) -> Iterator[str]:
    for path in map(Path.absolute, paths):
        yield (path.relative_to(base) if path.is_relative_to(base) else path).as_posix()


def files_of(path: Path) -> list[Path]:
    record = read(path) if path.suffix == ".json" else None
    return [file.absolute() for key in _PATHS for file in record[key]] if record else []


def in_use() -> set[Path]:
    """Every file that some name leads to."""
    paths = *home().glob("names/*/*/*.json"), *of_created()
    return {file for path in paths for file in files_of(path)}


def all_known() -> bool:
    """If a created model's record is damaged, or of a later version, there is no telling which files it uses."""
    return all(map(read, of_created()))


def locked() -> contextlib.AbstractContextManager[object]:
    """Keeps other threads and processes from deleting a file while it is being given a name. Never held for long."""
    import filelock

    home().mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(home() / "store.lock")
