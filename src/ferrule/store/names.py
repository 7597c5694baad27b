"""What a MODEL argument means."""

import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ferrule.base.errors import Error
from ferrule.store.model import Model, NotFound

USUAL_TYPE = "Q4_K_M"  # of a repository of GGUF files
CHECKPOINT = "(checkpoint)"  # among file types, the form that can become any of them

_LONGEST = 1024  # more than any name that can be stored
_REPOSITORY = re.compile(r"(?a)(?P<repository>\w[\w.-]{0,95}/\w[\w.-]{0,95})(:(?P<tag>[\w./+ -]{1,150}))?")
_HUB_ADDRESS = re.compile(r"(?i)^(https?://)?(huggingface|hf)\.co/")
_OLLAMA_ADDRESS = re.compile(r"(?i)^(https?://)?(registry\.ollama\.ai/|ollama\.com/)?(library/)?")
_PART = r"\w[\w.-]{0,95}"
_OLLAMA_NAME = re.compile(rf"(?a)(({_PART}(:\d+)?/)?{_PART}/)?{_PART}(:{_PART})?")


@dataclass(frozen=True)
class Name:
    place: Path | str  # a file or folder that exists, or a repository on the hub
    tag: str | None = None  # what follows the colon
    stored: Model | None = None
    listed: str = ""  # a repository's name as it was asked for

    @property
    def title(self) -> str:
        return self.place.resolve().name if isinstance(self.place, Path) else self.place.partition("/")[2]


def shortest(name: str) -> str:
    """A stored model's name as it is listed: with a tag, and without the parts that Ollama takes for granted."""
    name = _OLLAMA_ADDRESS.sub("", _HUB_ADDRESS.sub("hf.co/", name.strip()))
    return name if re.search(r":[^/]*$|/.*:", name) else f"{name}:latest"


def key(name: str) -> str:
    """What all the spellings of a name share."""
    return shortest(name[:_LONGEST]).lower()


def new_name(name: str) -> str:
    if not _OLLAMA_NAME.fullmatch(short := shortest(name[:_LONGEST])):
        raise Error(f"{name!r:.200} is not a valid model name. Write it like my-model, my-model:v2 or me/my-model.")
    return short


def repository(text: str) -> Name | None:
    found = _REPOSITORY.fullmatch(_HUB_ADDRESS.sub("", text))
    if not found or (text.lower().endswith(".gguf") and not found["tag"]):
        return None
    tag = found["tag"] if (found["tag"] or "").lower() != "latest" else None
    return Name(found["repository"], tag, listed=shortest(text))


def on_disk(model: str | os.PathLike[str]) -> Name | None:
    text = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if not text or not isinstance(text, str):
        raise Error(f"A model is named by a .gguf file, a checkpoint folder or owner/repo, not by {model!r}.")
    if path := _existing(text):
        return Name(path)
    before, _, tag = text.rpartition(":")
    if tag and not re.search(r"[/\\]", tag) and (path := _existing(before)):
        if not path.is_dir():
            raise Error(f"{before} is a file, so it takes no :{tag}. `ferrule convert` makes a file of another type.")
        return Name(path, tag)
    return None


def unknown(text: str, hint: str = "") -> Error:
    if text.lower().endswith(".gguf") or not _OLLAMA_NAME.fullmatch(text):
        return Error(f"{_not_on_disk(text)} Name a .gguf file, a checkpoint folder, or owner/repo on the hub.")
    return NotFound(f"{_not_on_disk(text)} No stored model has that name either.{hint or ' ' + how_to_get(text)}")


def how_to_get(name: str) -> str:
    if repository(name):
        return f"If it is on the Hugging Face hub, fetch it with `ferrule pull {name}`."
    if name.lower().endswith(".gguf") or not _OLLAMA_NAME.fullmatch(name):
        return "`ferrule list` shows the stored models, and `ferrule pull owner/repo` fetches one from the hub."
    return (
        f"Ferrule does not download from Ollama's registry: run `ollama pull {name}`, and it will use that copy, "
        "or fetch a model from the Hugging Face hub with `ferrule pull owner/repo`."
    )


def _existing(text: str) -> Path | None:
    expanded = os.path.expanduser(text)  # noqa: PTH111  Path's raises for an unknown user
    return Path(expanded) if os.path.exists(expanded) else None  # noqa: PTH110  Path's raises for too long a name


def _not_on_disk(text: str) -> str:
    return f"The file or folder {text} does not exist.{neighbour(text)}"


def neighbour(text: str) -> str:
    """A sentence that suggests a file beside this path and like it, if there is one."""
    path = Path(text)
    try:
        nearest = difflib.get_close_matches(path.name, [entry.name for entry in path.parent.iterdir()], 1, 0.8)
    except (OSError, ValueError):
        nearest = []
    return f" Did you mean {path.parent / nearest[0]}?" if nearest and nearest[0] != path.name else ""
