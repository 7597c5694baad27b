"""What a MODEL argument means."""

import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ferrule.base.errors import Error

USUAL_TYPE = "Q4_K_M"  # of a repository of GGUF files
CHECKPOINT = "(checkpoint)"  # among file types, the form that can become any of them

_REPOSITORY = re.compile(r"(?a)(?P<repository>\w[\w.-]{0,95}/\w[\w.-]{0,95})(:(?P<tag>[\w./+ -]{1,150}))?")
_HUB_ADDRESS = re.compile(r"^(https?://)?(huggingface|hf)\.co/")


@dataclass(frozen=True)
class Name:
    place: Path | str  # a file or folder that exists, or a repository on the hub
    tag: str | None = None  # what follows the colon

    @property
    def title(self) -> str:
        return self.place.resolve().name if isinstance(self.place, Path) else self.place.partition("/")[2]


def parse(model: str | os.PathLike[str]) -> Name:
    """Anything on the disk wins over a repository of the same name."""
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
    found = _REPOSITORY.fullmatch(_HUB_ADDRESS.sub("", text)) if isinstance(model, str) else None
    if not found or (text.lower().endswith(".gguf") and not found["tag"]):
        raise Error(f"{not_on_disk(text)} Name a .gguf file, a checkpoint folder, or owner/repo on the hub.")
    return Name(found["repository"], found["tag"])


def _existing(text: str) -> Path | None:
    expanded = os.path.expanduser(text)  # noqa: PTH111  Path's raises for an unknown user
    return Path(expanded) if os.path.exists(expanded) else None  # noqa: PTH110  Path's raises for too long a name


def not_on_disk(text: str) -> str:
    """Say that a path does not exist, and name a neighbour that looks like it."""
    path = Path(text)
    try:
        nearest = difflib.get_close_matches(path.name, [entry.name for entry in path.parent.iterdir()], 1, 0.8)
    except (OSError, ValueError):
        nearest = []
    hint = f" Did you mean {path.parent / nearest[0]}?" if nearest and nearest[0] != path.name else ""
    return f"The file or folder {text} does not exist.{hint}"
