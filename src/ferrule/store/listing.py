"""Finding a model among a repository's file names."""

import re
from collections.abc import Iterable

from ferrule.base.errors import Error
from ferrule.formats.file_types import ALIASES
from ferrule.gguf.layout import SHARD_NAME, shard_names

_COMPANION = re.compile(r"(?i)mmproj|(^|/)mtp-|(^|[/._-])imatrix\.gguf$")
_SPELLINGS = {"F16": "FP16", "F32": "FP32"} | {medium: short for short, medium in ALIASES.items()}
_TYPE_IN_NAME = re.compile(r"(?i)(?<![a-z0-9])([it]?q\d(_[a-z0-9]{1,3})+|b?fp?(16|32)|[mn][xv]fp4(_moe)?)(?![a-z0-9])")


def gguf_models(files: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files, by its name without shard numbers and ending."""
    models: dict[str, list[str]] = {}
    for name in files:
        if shard := SHARD_NAME.fullmatch(name):
            models.setdefault(shard["stem"], shard_names(shard["stem"], max(int(shard["count"]), 1)))
        elif name.lower().endswith(".gguf"):
            models[name[: -len(".gguf")]] = [name]  # wins over shards of the same model
    return {stem: names for stem, names in models.items() if not _COMPANION.search(names[0])}


def type_in(stem: str) -> str:
    """The file type that a model's name states, or else the name."""
    found = [match[0].upper() for match in _TYPE_IN_NAME.finditer(stem)]
    return found[-1] if found else stem


def choose(repository: str, models: dict[str, list[str]], tag: str) -> list[str] | None:
    """The files of the model with that name, that type, or that ending to its name."""
    upper = ALIASES.get(tag.upper(), tag.upper())
    for matches in (
        [stem for stem, names in models.items() if tag.lower() in (stem.lower(), names[0].lower())],
        [stem for stem in models if type_in(stem) == upper],
        [stem for stem in models if type_in(stem) == _SPELLINGS.get(upper)],
        [stem for stem in models if re.search(rf"(?i)[-./]{re.escape(tag)}$", stem)],
    ):
        if len(matches) > 1:
            raise Error(f"{repository} has several {tag} models. Name one after the colon: {', '.join(matches)}.")
        if matches:
            return models[matches[0]]
    return None
