"""The files of created models: uploads, under their checksums, and what was made from them."""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from ferrule.base.errors import Error
from ferrule.base.files import atomic_write
from ferrule.store import records
from ferrule.store.model import NotFound

_UNUSED_SECONDS = 24 * 3600
_SPARE_BYTES = 1 << 28  # an upload never fills the disk
_OURS = re.compile(r"sha256-[0-9a-f]{64}|made-[0-9a-f]{16}\.gguf|\.[0-9a-f]{16}\.partial|staged-\w{8}")


def folder() -> Path:
    # Not `blobs`, which would be Ollama's own folder if both programs were given one home.
    return records.created_folder() / "files"


def is_ours(file: Path) -> bool:
    return file.parent == folder() and _OURS.fullmatch(file.name) is not None


def _path(digest: str) -> Path:
    if not (found := re.fullmatch(r"sha256[:-]([0-9a-f]{64})", digest.lower())):
        raise Error(f"{digest!r:.100} is not a digest. Write it as sha256: and 64 hex digits.")
    return folder() / f"sha256-{found[1]}"


def has_blob(digest: str) -> bool:
    """Whoever is told that it has will not upload it, so its day starts again."""
    path = _path(digest)
    with contextlib.suppress(OSError):
        path.chmod(path.stat().st_mode)  # which sets st_ctime, and not the time in a model's digest
    return path.is_file()


def uploaded(digest: str) -> Path:
    if not has_blob(digest):
        raise NotFound(f"The blob {digest} is not stored. Upload it first.")
    return _path(digest)


def add_blob(digest: str, pieces: Iterable[bytes]) -> None:
    """Store an upload, if it is whole and has that checksum."""
    path, checksum = _path(digest), hashlib.sha256()
    prune()
    folder().mkdir(parents=True, exist_ok=True)
    room = shutil.disk_usage(folder()).free - _SPARE_BYTES
    with contextlib.suppress(FileExistsError), atomic_write(path) as file:
        for piece in pieces:
            if file.tell() + len(piece) > room:
                raise Error(f"The disk of {folder()} has no room for this upload. Free some, or set FERRULE_HOME.")
            checksum.update(piece)
            file.write(piece)
        if not path.name.endswith(checksum.hexdigest()):
            raise Error(f"The upload's digest is sha256:{checksum.hexdigest()}, not {digest}. Send it again.")
        if path.exists():
            raise FileExistsError  # a model may be using it, and would seem to have changed


def fresh() -> Path:
    """A name for a file that is about to be made."""
    folder().mkdir(parents=True, exist_ok=True)
    return folder() / f"made-{secrets.token_hex(8)}.gguf"


def link(file: Path, path: Path) -> Path:
    """A second name for one of Ferrule's own files."""
    try:
        os.link(file, path)
    except OSError:  # exFAT has no links
        shutil.copyfile(file, path)
    return path


def prune() -> None:
    """Delete uploads that no model came to use, and what a killed process left."""
    with records.locked():
        if records.all_known():
            for path in filter(is_ours, set(folder().glob("*")) - records.in_use()):
                with contextlib.suppress(OSError):
                    if time.time() - path.stat().st_ctime > _UNUSED_SECONDS:
                        (shutil.rmtree if path.is_dir() else os.unlink)(path)
