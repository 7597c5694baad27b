"""From a MODEL argument to a file on this machine."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ferrule.base.errors import Error
from ferrule.store import catalog, conversions, pulled
from ferrule.store.model import Model
from ferrule.store.names import Name, neighbour, on_disk, repository, unknown

Named = str | os.PathLike[str] | Model
Result = TypeVar("Result")


def parse(model: Named) -> Name:
    """Anything on the disk wins over a stored model of the same name, and that over a repository."""
    if isinstance(model, Model):
        return Name(model.path, stored=model)
    if name := on_disk(model):
        return name
    if not isinstance(model, str):
        raise unknown(os.fspath(model))
    with catalog.explained(model):
        entry, name = catalog.lookup(model), repository(model)
        if name and (not entry or entry.origin == "hub"):
            return replace(name, stored=entry.load() if entry else None)
        if entry:
            return parse(entry.load())
    raise unknown(model, catalog.nearest(model))


def locate(model: Named) -> Model:
    """The model with its preset, downloaded and converted first if need be."""
    name = parse(model)
    with catalog.explained(model):
        if name.stored:
            return name.stored
        if not isinstance(name.place, Path):
            return _from_hub(pulled.runnable, name)
        path = conversions.converted(name.place, name) if name.place.is_dir() else name.place
        return Model.of(name.title, "path", [path], path)


def resolve(model: Named) -> Path:
    """The model's GGUF file, or its first shard."""
    return locate(model).path


def original(name: Name) -> Path:
    """The most precise form of a model, to convert from: a checkpoint folder or a GGUF file."""
    return name.place if isinstance(name.place, Path) else _from_hub(pulled.original, name)


def _from_hub(fetch: Callable[[Name], Result], name: Name) -> Result:
    try:
        return fetch(name)
    except Error as error:  # folder/file looks just like owner/repo
        raise type(error)(f"{error}{neighbour(str(name.place))}") from error.__cause__
