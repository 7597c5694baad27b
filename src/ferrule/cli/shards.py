"""`ferrule split` and `ferrule merge`."""

from typing import Annotated

import typer

from ferrule.base.errors import Error
from ferrule.cli.arguments import Model, Output, byte_count
from ferrule.cli.display import note


def split(
    model: Model,
    stem: Annotated[str, typer.Argument(metavar="OUT", help="Shards are named OUT-00001-of-0000N.gguf and so on.")],
    max_size: Annotated[str | None, typer.Option(metavar="BYTES", help="Most bytes a shard, such as 2G.")] = None,
    max_tensors: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Most tensors a shard; 128 if no limit is given.")
    ] = None,
) -> None:
    """Split a model into shards, and print their names."""
    from ferrule import gguf
    from ferrule.store.resolve import resolve

    max_bytes = None if max_size is None else byte_count(max_size)
    if stem.endswith(("/", "\\")) or not stem.strip("."):
        raise Error(f"OUT is how the shards' names start, such as {stem.rstrip('/') or '.'}/model.")
    with gguf.open(resolve(model)) as file:
        paths = gguf.write_shards(
            stem.removesuffix(".gguf"),
            file.typed_metadata,
            file.tensors,
            max_bytes=max_bytes,
            max_tensors=max_tensors or (None if max_bytes else 128),
            inputs=file.paths,
            progress="Splitting",
        )
    for path in paths:
        print(path)
        if max_bytes and path.stat().st_size > max_bytes:
            note(f"{path.name} is larger than {max_size}, because a tensor cannot be divided.")


def merge(model: Model, output: Output) -> None:
    """Join shards into one file. MODEL is the first shard."""
    from ferrule import gguf
    from ferrule.store.resolve import resolve

    with gguf.open(resolve(model)) as file:
        gguf.write(output, file.typed_metadata, file.tensors, inputs=file.paths, progress="Merging")
