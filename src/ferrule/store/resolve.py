"""From a MODEL argument to a file on this machine. A GGUF file's path needs none of the store's other modules."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ferrule.base.errors import Error
from ferrule.store.model import Model, explained
from ferrule.store.names import Name, neighbour, on_disk, repository, unknown

Named = str | os.PathLike[str] | Model
Result = TypeVar("Result")
_log = logging.getLogger(__name__)


def parse(model: Named) -> Name:
    """A file or a checkpoint wins over a stored model of the same name, and that over a repository."""
    if isinstance(model, Model):
        return Name(model.path, stored=model)
    local = on_disk(model)
    # A folder with only a Modelfile in it often has the name of its model.
    if local and (
        not isinstance(model, str) or Path(local.place).is_file() or Path(local.place, "config.json").exists()
    ):
        return local
    if not isinstance(model, str):
        raise unknown(os.fspath(model))
    from ferrule.store import catalog

    with explained(model):
        stored = entry.load() if (entry := catalog.lookup(model)) else None
    if local and not stored:
        return local
    if (name := repository(model)) and (not stored or stored.origin == "hub" or _is_ollamas_download(stored)):
        return replace(name, stored=stored)
    if stored:
        return parse(stored)
    raise unknown(model, catalog.nearest(model))


def _is_ollamas_download(model: Model) -> bool:
    return model.origin == "ollama" and model.name.startswith("hf.co/")


def locate(model: Named) -> Model:
    """The model with its preset, downloaded and converted first if need be."""
    if (name := parse(model)).stored:
        return name.stored
    with explained(model):
        if not isinstance(path := name.place, Path):
            from ferrule.store import pulled

            return _from_hub(pulled.runnable, name)
        if path.is_dir():
            from ferrule.store import conversions

            path = conversions.converted(path, name)
        return Model.of(name.title, "path", [path], path)


def resolve(model: Named) -> Path:
    """The model's GGUF file, or its first shard."""
    return _weights_alone(locate(model))


def original(name: Name) -> Path:
    """The most precise form of a model, to convert from: a checkpoint folder or a GGUF file."""
    if isinstance(name.place, Path):
        return _weights_alone(name.stored) if name.stored else name.place
    from ferrule.store import pulled

    return _from_hub(pulled.original, name)


def _weights_alone(model: Model) -> Path:
    if model.adapters:
        _log.warning("%s has adapters. Only the weights beneath them are used here.", model.name)
    return model.path


def _from_hub(fetch: Callable[[Name], Result], name: Name) -> Result:
    try:
        return fetch(name)
    except Error as error:  # folder/file looks just like owner/repo
        raise type(error)(f"{error}{neighbour(str(name.place))}") from error.__cause__
