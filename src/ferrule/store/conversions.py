"""Checkpoints, converted once and kept."""

import contextlib
import hashlib
import os
import re
import sys
from pathlib import Path

from ferrule.base.files import home
from ferrule.formats.file_types import FileType

# Raise this when a checkpoint would convert to a file that behaves differently. Older files are then made again.
VERSION = 1


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def converted(checkpoint: Path, kind: FileType, title: str) -> Path:
    """The checkpoint as a file of that type, which is made again if any file that it came from has changed."""
    from ferrule.convert.checkpoint import checkpoint_files

    states = [(path.name, (state := path.stat()).st_size, state.st_mtime_ns) for path in checkpoint_files(checkpoint)]
    plain_title = re.sub(r"[^\w.-]", "_", title)[:40]
    folder = home() / "converted" / f"{plain_title}-{_digest(os.fspath(checkpoint.resolve()))}"
    path = folder / f"{kind}-{_digest((VERSION, sorted(states)))}.gguf"
    if not path.is_file():
        _convert(checkpoint, kind, title, path)
    return path


def _convert(checkpoint: Path, kind: FileType, title: str, path: Path) -> None:
    import filelock

    from ferrule.convert.conversion import write_converted
    from ferrule.convert.plan import Request, make_plan
    from ferrule.convert.source import open_source

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.parent / "lock")
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        print(f"Waiting for another process that is converting {title}.", file=sys.stderr)
        held = lock.acquire()
    with held:
        if path.is_file():
            return
        # With the lock held, partial files can only be those of a process that was killed.
        outdated = (
            other for other in path.parent.glob("*.gguf") if other.name.split("-")[1:] != path.name.split("-")[1:]
        )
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
