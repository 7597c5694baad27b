"""Arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule.base.errors import Error

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .gguf file, a checkpoint folder, owner/repo[:TYPE] on the hub, or a name from `ferrule list`.",
    ),
]
Output = Annotated[Path, typer.Argument(metavar="OUT.gguf", help="The file to write.")]
Device = Annotated[str, typer.Option(help="auto, or names from `ferrule devices` in order of preference: cuda,cpu.")]
Threads = Annotated[int | None, typer.Option(help="CPU threads. By default, one for each core that may be used.")]
Context = Annotated[int | None, typer.Option(help="The most tokens in a sequence. By default, the model's own limit.")]
Draft = Annotated[
    str | None, typer.Option(metavar="MODEL", help="A smaller model that guesses ahead. Replies stay the same.")
]
CacheType = Annotated[str | None, typer.Option(help="Of keys and values: F16, or Q8_0 for about half the memory.")]
Parallel = Annotated[int, typer.Option(min=1, max=64, help="The most replies that a model makes at once.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def repeated(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} Can be repeated.")


def byte_count(text: str) -> int:
    """500M, 1.5 GB and the like count in thousands; 2GiB counts in 1,024s."""
    parts = re.fullmatch(r"(?ai)(\d{1,15}(?:\.\d{1,15})?) ?(?:([kmgt])(i?))?b?", text.strip())
    if parts:
        number, unit, binary = parts.groups("")
        if size := round(float(number) * (1024 if binary else 1000) ** ["", *"kmgt"].index(unit.lower())):
            return size
    raise Error(f"{text!r} is not a size. Write it like 500M, 1.5GB or 2GiB.")


def assignment(text: str, form: str) -> tuple[str, str]:
    """The two sides of an option's NAME=VALUE."""
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise Error(f"{text!r} must have the form {form}.")
    return name.strip(), value
