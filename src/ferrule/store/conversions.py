"""Checkpoints, converted once and kept."""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ferrule.base.files import home, taking_turns
from ferrule.formats.file_types import FileType, file_type
from ferrule.store import records
from ferrule.store.model import Entry, Model, Progress
from ferrule.store.names import Name

# Raise this when a checkpoint would convert to a file that behaves differently. Older files are then made again.
VERSION = 1
_FILE = re.compile(r"\w+-[0-9a-f]{16}\.gguf")


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def converted(checkpoint: Path, name: Name, progress: Progress | None = None) -> Path:
    """The checkpoint as a file of the named type, which is made again if any file that it came from changes."""
    from ferrule.convert.checkpoint import checkpoint_files

    kind, title = file_type(name.tag or usual_type(checkpoint)), name.title
    states = [(path.name, (state := path.stat()).st_size, state.st_mtime_ns) for path in checkpoint_files(checkpoint)]
    plain_title = re.sub(r"[^\w.-]", "_", title)[:40]
    folder = home() / "converted" / f"{plain_title}-{_digest(os.fspath(checkpoint.resolve()))}"
    path = folder / f"{kind}-{_digest((VERSION, sorted(states)))}.gguf"
    if not path.is_file():
        if progress:
            progress(f"converting to {kind}", 0, 0)
        _convert(checkpoint, kind, title, path)
    return path


def is_ours(file: Path) -> bool:
    return file.absolute().parent.parent == home().absolute() / "converted" and bool(_FILE.fullmatch(file.name))


def entries() -> Iterator[Entry]:
    """The conversions that no name on the hub leads to. Two folders may have one title, so a name has a digest too."""
    named = records.in_use()
    for path in sorted(filter(is_ours, home().glob("converted/*/*.gguf"))):
        if path.absolute() not in named:
            name = f"{path.parent.name[:-10]}:{path.name.partition('-')[0]}"
            yield Entry(name, "converted", path, partial(Model.of, name, "converted", [path], path))


def _convert(checkpoint: Path, kind: FileType, title: str, path: Path) -> None:
    from ferrule.convert.conversion import write_converted
    from ferrule.convert.plan import Request, make_plan
    from ferrule.convert.source import open_source

    path.parent.mkdir(parents=True, exist_ok=True)
    with taking_turns(path.parent / "lock", f"converting {title}"):
        if path.is_file():
            return
        # With the lock held, partial files can only be those of a process that was killed.
        # A download that was deleted and fetched again looks changed, but its conversions still have their names.
        named = {file for each in home().glob(f"names/*/*/converted-{VERSION}-*") for file in records.files_of(each)}
        others = (other for other in path.parent.glob("*.gguf") if other.absolute() not in named)
        outdated = (other for other in others if other.name.split("-")[1:] != path.name.split("-")[1:])
        for other in (*path.parent.glob(".*.partial"), *outdated):
            with contextlib.suppress(OSError):  # Windows keeps a file that is in use
                other.unlink()
        with open_source(checkpoint, title) as source:
            plan = make_plan(source, Request(kind))
            write_converted(source, plan, path, progress=f"Converting {title} to {kind}")
        for remark in plan.remarks:
            print(remark, file=sys.stderr)


def usual_type(source: Path) -> str:
    """What a checkpoint or a GGUF file is converted to, unless another type is named. Codecs keep more precision."""
    from ferrule import gguf
    from ferrule.convert.checkpoint import read_config
    from ferrule.convert.source import is_codec
    from ferrule.models.codec import CodecFamily
    from ferrule.models.registry import family_for_checkpoint

    if source.is_dir():
        return "F16" if isinstance(family_for_checkpoint(read_config(source)), CodecFamily) else "Q8_0"
    with gguf.open(source) as file:
        return "F16" if is_codec(file) else "Q8_0"
