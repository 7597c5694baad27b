"""The files for a model that is being created."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from ferrule import gguf
from ferrule.base.errors import Error
from ferrule.convert.conversion import write_converted
from ferrule.convert.plan import Request, make_plan
from ferrule.convert.source import open_source
from ferrule.formats.file_types import FileType, file_type
from ferrule.gguf.layout import MAGIC, SHARD_NUMBER
from ferrule.store import blobs
from ferrule.store.conversions import usual_type
from ferrule.store.model import Progress

MAX_FILES = 1024
_PLAIN_NAME = re.compile(r"(?a)(\w[\w.+ -]{0,199}/){0,3}\w[\w.+ -]{0,199}")


def quantized(path: Path, kind: FileType, title: str, progress: Progress) -> Path:
    with open_source(path, title) as source:
        plan = make_plan(source, Request(kind))
        progress(f"converting to {kind}", 0, 0)
        write_converted(source, plan, made := blobs.fresh())
    return made


def from_uploads(files: Mapping[str, str], kind: FileType | None, title: str, progress: Progress) -> Path:
    """One GGUF file, from a GGUF file, its shards or a checkpoint. `files` gives each file name's digest."""
    if len(files) > MAX_FILES:
        raise Error(f"A model may come in at most {MAX_FILES:,} files, not {len(files):,}.")
    uploads = {name: blobs.uploaded(digest) for name, digest in files.items()}
    models = {name: path for name, path in uploads.items() if _is_gguf(path)}
    if not models:
        if "config.json" not in uploads:
            raise Error("These files hold neither a GGUF file nor a checkpoint with its config.json.")
        with _staged(uploads) as folder:
            return quantized(folder, kind or file_type(usual_type(folder)), title, progress)
    # A projector serves images, which Ferrule does not take.
    if len(models := {name: path for name, path in models.items() if "mmproj" not in name.lower()} or models) == 1:
        [path] = models.values()
        with gguf.open(path) as file:
            _require(file, "model")
        return quantized(path, kind, title, progress) if kind else path
    with _staged(models) as folder, gguf.open(folder / min(models)) as file:
        if SHARD_NUMBER not in file.metadata or len(file.paths) != len(models):
            raise Error(f"These are several models, and not the shards of one: {', '.join(models)}.")
        if kind:
            return quantized(file.path, kind, title, progress)
        gguf.write(merged := blobs.fresh(), file.typed_metadata, file.tensors)
        return merged


def adapters_from_uploads(files: Mapping[str, str]) -> Sequence[Path]:
    paths = [blobs.uploaded(digest) for digest in files.values()]
    for name, path in zip(files, paths, strict=True):
        if not _is_gguf(path):
            raise Error(f"The adapter {name} is not a GGUF file. Convert it, or use it with `ferrule run --lora`.")
        with gguf.open(path) as file:
            _require(file, "adapter")
    return paths


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _require(file: gguf.File, kind: str) -> None:
    if (found := file.value("general.type", str, kind)) != kind:
        raise Error(f"The {kind} that was uploaded is a GGUF file of another kind: {found}.")


@contextlib.contextmanager
def _staged(uploads: Mapping[str, Path]) -> Iterator[Path]:
    """A folder with the uploads under their own names, by which a checkpoint's files and shards find each other."""
    with tempfile.TemporaryDirectory(prefix="staged-", dir=blobs.folder()) as folder:
        for name, path in uploads.items():
            if not _PLAIN_NAME.fullmatch(name):
                raise Error(f"{name!r:.100} is not a plain file name within the model's folder.")
            (staged := Path(folder, PurePosixPath(name))).parent.mkdir(parents=True, exist_ok=True)
            blobs.link(path, staged)
        yield Path(folder)
