"""A model on this machine: its file, and what it is to be used with."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from ferrule.base.errors import Error
from ferrule.base.files import home
from ferrule.store.parameters import as_options

Origin = Literal["path", "hub", "converted", "created", "ollama"]
Progress = Callable[[str, int, int], None]  # what is being done, bytes so far, and bytes in all (0 if unknown)


class NotFound(Error):
    """Nothing is stored under that name."""


@contextlib.contextmanager
def explained(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"{name} could not be prepared: {error}. Ferrule keeps models in {home()}; FERRULE_HOME moves it."
        ) from error


@dataclass(frozen=True)
class Preset:
    """What a Modelfile adds to the weights."""

    system: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)  # under Ollama's names
    messages: Sequence[Mapping[str, Any]] = ()
    template: str = ""  # in Go's syntax
    renderer: str = ""  # names code in Ollama that takes a template's place
    licenses: Sequence[str] = ()

    def __post_init__(self) -> None:
        texts = (self.system, self.template, self.renderer, *self.licenses)
        turns = (each.get(key, "") for each in self.messages for key in ("role", "content"))
        if not (
            isinstance(self.parameters, Mapping)
            and all(isinstance(each, Mapping) for each in self.messages)
            and all(isinstance(text, str) for text in (*texts, *turns))
        ):
            raise Error("A model's parameters must be an object, and its messages objects with a role and a text.")

    @property
    def options(self) -> dict[str, Any]:
        """The parameters that shape a reply, as keywords of `LLM.generate`."""
        return as_options(self.parameters)

    def beneath(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A call's options, and these where it gives none. `...` is not a choice, nor is None for `seed` or `stop`."""
        unchosen = (
            name for name, value in given.items() if value is ... or (value is None and name in ("seed", "stop"))
        )
        return self.options | {name: given[name] for name in given.keys() - set(unchosen)}

    def over(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """A file's metadata, with this template in place of its own."""
        if not self.template and not self.renderer:
            return metadata
        from ferrule.store.templates.choice import with_template

        return with_template(metadata, self.template, self.renderer)

    def conversation(self, messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """`messages` after the stored ones. A system message at their start takes the place of the stored one."""
        if messages and isinstance(messages[0], Mapping) and messages[0].get("role") in ("system", "developer"):
            return [messages[0], *self.messages, *messages[1:]]
        return [*([{"role": "system", "content": self.system}] if self.system else []), *self.messages, *messages]


@dataclass(frozen=True)
class Model:
    """`LLM` takes one in place of a name, and applies its preset and adapters."""

    name: str  # as it is listed, always with a tag
    origin: Origin
    files: Sequence[Path]  # a GGUF file's shards
    size: int  # bytes
    modified: datetime
    digest: str  # 64 hex digits that change when the model does. Not a checksum of the weights.
    preset: Preset = field(default_factory=Preset)
    adapters: Sequence[Path] = ()

    @property
    def path(self) -> Path:
        return self.files[0]

    @staticmethod
    def of(
        name: str,
        origin: Origin,
        files: Sequence[Path],
        record: Path,
        preset: Preset | None = None,
        adapters: Sequence[Path] = (),
    ) -> Model:
        """The model that the file `record` describes."""
        preset, states = preset or Preset(), [(path.name, path.stat()) for path in (*files, *adapters)]
        identity = (
            json.dumps(asdict(preset), sort_keys=True),
            [(title, state.st_size, state.st_mtime_ns) for title, state in states],
        )
        size, digest = sum(state.st_size for _, state in states), hashlib.sha256(ascii(identity).encode()).hexdigest()
        modified = datetime.fromtimestamp(record.stat().st_mtime, UTC)
        return Model(name, origin, files, size, modified, digest, preset, adapters)


@dataclass(frozen=True)
class Entry:
    """A name in the store. Its model is read only when it is wanted."""

    name: str
    origin: Origin
    record: Path  # the file without which the name would not be there
    load: Callable[[], Model]
