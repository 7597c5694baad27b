"""Where calibrations keep their work, so that they can resume, and when it is deleted.

    calibration/MODEL/JOB.unfinished  one for each output that is not yet written
                      model.gguf      a checkpoint, in the type that it came in
                      written.npy     the text that the model wrote
                      TEXT/           the survey of one text
                      TEXT/TYPES/     the matrices rounded so far

Each name in capitals is a digest of all that the content depends on. While any job is unfinished, all of its model's
folder stays. Otherwise the last text and survey stay, since a model often gets several types in a row.
"""

import contextlib
import hashlib
import logging
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from ferrule.base.files import UNUSED_SECONDS, Stamp, home, taking_turns
from ferrule.base.version import __version__

_log = logging.getLogger(__name__)
_DIGEST = re.compile("[0-9a-f]{32}")


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


class ModelFolder:
    def __init__(self, path: Path, job: object) -> None:
        self.path, self.copy, self._mark = path, path / "model.gguf", path / f"{digest(job)}.unfinished"
        self._begun, self._text = False, path

    def for_text(self, tokens: object) -> Path:
        self._text = self.path / digest(tokens)
        self._text.mkdir(exist_ok=True)
        return self._text

    def begin(self) -> None:
        """Before any long work. Up to here, a refusal leaves nothing behind and takes nothing away."""
        if self._begun:
            return
        if self._mark.exists():
            _log.warning("Resuming with what an earlier run left in %s.", self.path)
        self._begun = True
        self._mark.touch()
        for other in _folders_in(self.path.parent, but=self.path):
            lock = filelock.FileLock(_lock_file(other))
            with contextlib.suppress(filelock.Timeout, OSError), lock.acquire(blocking=False):
                if not _is_unfinished(other):
                    delete(other)

    def end(self, *, finished: bool) -> None:
        if finished and self._begun:
            self._mark.unlink(missing_ok=True)
        if _is_unfinished(self.path):
            return
        self.copy.unlink(missing_ok=True)
        for folder in [*_folders_in(self.path, but=self._text), *_folders_in(self._text)] if self._begun else []:
            delete(folder)


@contextlib.contextmanager
def model_folder(files: list[Path], job: object) -> Iterator[ModelFolder]:
    """For one process at a time."""
    path = home() / "calibration" / digest(__version__, [Stamp.of(file, file.stat()) for file in files])
    path.parent.mkdir(parents=True, exist_ok=True)
    with taking_turns(_lock_file(path), "calibrating this model"):
        path.mkdir(exist_ok=True)
        for left_over in path.rglob(".*.partial"):
            left_over.unlink()
        folder, finished = ModelFolder(path, job), False
        try:
            yield folder
            finished = True
        finally:
            folder.end(finished=finished)


def delete(folder: Path) -> None:
    """Under another name, so that a kill leaves no half of it where a later run would look."""
    shutil.rmtree(folder.rename(folder.with_name(secrets.token_hex(16))))


def _lock_file(folder: Path) -> Path:
    return folder.with_suffix(".lock")


def _folders_in(parent: Path, but: Path | None = None) -> list[Path]:
    return [each for each in parent.iterdir() if each != but and _DIGEST.fullmatch(each.name)]


def _is_unfinished(folder: Path) -> bool:
    return any(time.time() - mark.stat().st_mtime < UNUSED_SECONDS for mark in folder.glob("*.unfinished"))
