"""Which files a name on the hub led to, so that it leads there again without the network."""

import contextlib
import json
from pathlib import Path
from urllib.parse import quote

from ferrule.base.files import atomic_write, home

_VERSION = 1


def _path(repository: str, key: str) -> Path:
    return home() / "names" / repository.lower() / f"{quote(key.lower(), safe='')}.json"


def recall(repository: str, key: str) -> Path | None:
    """The first of the recorded files, if all are still there. A damaged record counts as none."""
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
        record = json.loads(_path(repository, key).read_bytes())
        paths = [home() / name for name in record["files"]]
        if record["version"] == _VERSION and all(path.exists() for path in paths):
            return paths[0]
    return None


def remember(repository: str, key: str, paths: list[Path]) -> None:
    # Paths inside the home folder are kept relative to it, so that it can be moved.
    base, absolute = home().absolute(), (path.absolute() for path in paths)
    files = [(path.relative_to(base) if path.is_relative_to(base) else path).as_posix() for path in absolute]
    record = _path(repository, key)
    with contextlib.suppress(OSError):  # the model is still usable, with the network
        record.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(record) as file:
            file.write(json.dumps({"version": _VERSION, "files": files}).encode())
