"""From a model's name to a file on this machine."""

import os
from collections.abc import Sequence
from pathlib import Path

from ferrule.base.errors import Error
from ferrule.base.files import home
from ferrule.formats.file_types import file_type
from ferrule.store import conversions, records
from ferrule.store.names import CHECKPOINT, USUAL_TYPE, Name, parse

_TO_RUN = (USUAL_TYPE, CHECKPOINT)
_TO_CONVERT = (CHECKPOINT, "BF16", "F16", "F32", USUAL_TYPE)


def resolve(model: str | os.PathLike[str]) -> Path:
    """The model's GGUF file, or its first shard, which is downloaded and converted first if need be."""
    name = parse(model)
    try:
        if isinstance(name.place, Path):
            return _runnable(name.place, name)
        # A conversion is recorded too, so that it outlives the download that it came from.
        key = f"converted-{conversions.VERSION}-{name.tag or 'default'}"
        if path := records.recall(name.place, key):
            return path
        fetched = _fetched(name.place, name.tag, _TO_RUN)
        if (path := _runnable(fetched, name)) != fetched:
            records.remember(name.place, key, [path])
        return path
    except OSError as error:
        raise Error(
            f"{model} could not be prepared: {error}. Ferrule keeps models in {home()}; FERRULE_HOME moves it."
        ) from error


def original(name: Name) -> Path:
    """The most precise form of a model, to convert from: a checkpoint folder or a GGUF file."""
    return name.place if isinstance(name.place, Path) else _fetched(name.place, name.tag, _TO_CONVERT)


def _runnable(path: Path, name: Name) -> Path:
    if not path.is_dir():
        return path
    return conversions.converted(path, file_type(name.tag or conversions.usual_type(path)), name.title)


def _fetched(repository: str, tag: str | None, preferred: Sequence[str]) -> Path:
    preferred = (tag, CHECKPOINT) if tag else preferred
    key = "fetched-" + "-".join(form.strip("()") for form in preferred)
    if path := records.recall(repository, key) or records.recall(repository, "fetched"):
        return path
    from ferrule.store.hub import fetch

    paths, serves_all_types = fetch(repository, tag, preferred)
    records.remember(repository, "fetched" if serves_all_types else key, paths)
    return paths[0]
