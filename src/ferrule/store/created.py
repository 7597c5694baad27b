"""Models that were given a name by create or copy."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ferrule.base.errors import Error
from ferrule.store import records
from ferrule.store.model import Entry, Model, Preset


def record_for(name: str) -> Path:
    return records.created_folder() / f"{hashlib.sha256(name.lower().encode()).hexdigest()[:32]}.json"


def save(name: str, files: Sequence[Path], preset: Preset, adapters: Sequence[Path]) -> Model:
    if missing := [path for path in (*files, *adapters) if not path.is_file()]:
        raise Error(f"{name} was not created, because {missing[0]} has been deleted meanwhile.")
    records.write(path := record_for(name), name=name, files=files, adapters=adapters, preset=asdict(preset))
    return _load(path, records.read(path) or {})


def entries() -> Iterator[Entry]:
    for path in records.of_created():
        if (record := records.read(path)) and "name" in record:
            yield Entry(record["name"], "created", path, partial(_load, path, record))


def _load(path: Path, record: dict[str, Any]) -> Model:
    name = record["name"]
    try:
        return Model.of(name, "created", record["files"], path, Preset(**record["preset"]), record["adapters"])
    except OSError as error:
        cause = f"{error.filename} cannot be read ({error.strerror}). It may have gone with the model that it came from"
    except (TypeError, KeyError):
        cause = f"{path} is damaged"
    raise Error(f"{name} cannot be used: {cause}. Create it again, or remove it with `ferrule rm {name}`.")
