"""`ferrule edit`."""

from pathlib import Path
from typing import Annotated

import typer

from ferrule.base.errors import Error, unknown_name
from ferrule.cli.arguments import Model, Output, assignment
from ferrule.cli.display import note

_SET_HELP = "Set a key. It keeps its type unless one is named, as in KEY:uint32=7 or 'KEY:string[]=[\"a\"]'."


def edit(
    model: Model,
    output: Output,
    values: Annotated[list[str] | None, typer.Option("--set", metavar="KEY[:TYPE]=VALUE", help=_SET_HELP)] = None,
    files: Annotated[
        list[str] | None,
        typer.Option("--set-file", metavar="KEY[:TYPE]=FILE", help="Set a key to a UTF-8 file's text."),
    ] = None,
    removed: Annotated[list[str] | None, typer.Option("--remove", metavar="KEY", help="Remove a key.")] = None,
) -> None:
    """Copy a model with other metadata. Each option may be repeated."""
    from ferrule import gguf
    from ferrule.gguf.editing import parse_value, type_name
    from ferrule.gguf.layout import SHARD_KEYS
    from ferrule.store.resolve import resolve

    if not (values or files or removed):
        raise Error("Nothing to change. Give --set, --set-file or --remove.")
    texts = [assignment(value, "KEY=VALUE") for value in values or ()]
    paths = [(name, Path(path).expanduser()) for name, path in (assignment(each, "KEY=FILE") for each in files or ())]
    texts += [(name, _read(path)) for name, path in paths]

    with gguf.open(resolve(model)) as file:
        metadata, changes = dict(file.typed_metadata), []
        for key in dict.fromkeys(removed or ()):
            if metadata.pop(key, None) is None:
                raise unknown_name("key", key, metadata)
            changes.append(f"Removed {key}")
        for name, text in texts:
            key, _, kind = (name, "", "") if name in metadata else name.partition(":")
            if key in SHARD_KEYS:
                raise Error(f"{key} describes shards. Use `ferrule split` or `ferrule merge`.")
            verb, old_kind = ("Changed", type_name(metadata[key])) if key in metadata else ("Added", None)
            metadata[key] = parse_value(key, text, kind.lower() or old_kind)
            changes.append(f"{verb} {key} ({type_name(metadata[key])})")
        inputs = [*file.paths, *(path for _, path in paths)]
        gguf.write(output, metadata, file.tensors, inputs=inputs, progress=f"Writing {output.name}")
    for change in changes:
        note(change)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
