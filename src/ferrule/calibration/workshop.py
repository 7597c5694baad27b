"""A model made ready for calibration, with the folder that lets a run resume.

    calibration/MODEL/model.gguf     a checkpoint, in the type that it came in
                      written.npy    the text that the model wrote
                      TEXT/          the survey of one text
                      TEXT/TYPES/    the matrices rounded so far

Each name in capitals is a digest of all that the content depends on.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ferrule.api.comparison import windows_of
from ferrule.api.llm import LLM
from ferrule.api.loading import Opened, open_model
from ferrule.base.errors import Error
from ferrule.base.files import UNUSED_SECONDS, Stamp, atomic_write, home
from ferrule.base.progress import Step, run_steps
from ferrule.base.version import __version__
from ferrule.calibration import texts
from ferrule.calibration.pieces import for_every_row
from ferrule.calibration.subject import Subject
from ferrule.convert.conversion import write_converted
from ferrule.convert.plan import Request, make_plan
from ferrule.convert.source import Source
from ferrule.formats.file_types import file_type
from ferrule.formats.reals import real_type

_log = logging.getLogger(__name__)
_DIGEST = re.compile("[0-9a-f]{32}")


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Workshop:
    source: Source
    opened: Opened
    folder: Path
    threads: int

    def subject(self, text: str | None, tokens: int) -> tuple[Subject, Path]:
        """Without a text, the model writes one. Also gives the folder for what is measured on it."""
        size = min(texts.WINDOW, self.opened.settings.context)
        if text is None:
            windows = self._written(size, -(-tokens // size))
        else:
            windows = texts.chosen_windows(windows_of(self.opened.tokenizer, text, size, "Add text."), tokens)
        (folder := self.folder / digest(windows.tolist())).mkdir(exist_ok=True)
        return Subject(for_every_row(self.opened.graph), self.opened.use == "generate", windows, self.threads), folder

    def run(self, label: str, steps: Iterable[Step], disk_bytes: int) -> None:
        if 0 < (free := shutil.disk_usage(self.folder).free) < disk_bytes:
            raise Error(
                f"Calibrating needs {disk_bytes / 1e9:.1f} GB in {self.folder.parent}, which has {free / 1e9:.1f} GB. "
                "Make room, lower --tokens, or set FERRULE_HOME to a folder on another disk."
            )
        run_steps(label, steps)

    def _written(self, size: int, count: int) -> NDArray[np.int32]:
        model, path = self.opened.settings.file.path, self.folder / "written.npy"
        if self.opened.use != "generate":
            raise Error(f"{self.source.files[0]} does not generate text, so it needs some to be given: --text FILE.")
        windows = np.load(path).tolist() if path.exists() else []

        def write() -> None:
            windows.extend(texts.written_windows(llm, size, len(windows)))
            with atomic_write(path) as file:
                np.save(file, np.array(windows, np.int32))

        if len(windows) < count:
            with LLM(model, "cpu", self.threads) as llm:
                run_steps("Writing a text", [Step(1, write) for _ in range(len(windows), count, texts.TOGETHER)])
        return np.array(windows[:count], np.int32)


@contextlib.contextmanager
def open_workshop(source: Source, threads: int) -> Iterator[Workshop]:
    """The text and the surveys of the model last finished are kept, since it often gets several types in a row."""
    if source.codec_matrices is not None:
        raise Error(f"{source.files[0]} is an audio codec. Only language models are calibrated.")
    stamps = [Stamp.of(path, path.stat()) for path in source.files]
    folder = home() / "calibration" / digest(__version__, stamps)
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = _lock(folder)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        _log.warning("Waiting for another process that is calibrating this model.")
        held = lock.acquire()
    with held, threadpool_limits(threads):
        _delete_others(folder)
        folder.mkdir(exist_ok=True)
        if (unfinished := folder / "unfinished").exists():
            _log.warning("Resuming with what an earlier run left in %s.", folder)
        unfinished.touch()
        for left_over in folder.rglob(".*.partial"):
            left_over.unlink()
        with open_model(_runnable(source, folder / "model.gguf", threads), None, None) as opened:
            yield Workshop(source, opened, folder, threads)
        (folder / "model.gguf").unlink(missing_ok=True)
        unfinished.unlink()


def _lock(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.with_suffix(".lock"))


def _delete_others(own: Path) -> None:
    """Those that are finished, or were given up long ago."""
    for folder in own.parent.iterdir():
        if folder != own and _DIGEST.fullmatch(folder.name):
            with contextlib.suppress(filelock.Timeout, OSError), _lock(folder).acquire(blocking=False):
                if not (mark := folder / "unfinished").exists() or time.time() - mark.stat().st_mtime > UNUSED_SECONDS:
                    shutil.rmtree(folder)


def _runnable(source: Source, copy: Path, threads: int) -> Path:
    if source.stored:
        return source.files[0]
    if not copy.exists():
        own = real_type(source.tensors["token_embd.weight"].read(0, 1).dtype)
        plan = make_plan(source, Request(file_type(own.name if own else "F32")))
        write_converted(source, plan, copy, "Reading the checkpoint", threads)
    return copy
