"""A model made ready for calibration: as a file that runs, with a text, and with a folder for the work."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ferrule.api.comparison import windows_of
from ferrule.api.llm import LLM
from ferrule.api.loading import Opened, open_model
from ferrule.base.errors import Error
from ferrule.base.files import atomic_write
from ferrule.base.progress import Step, run_steps
from ferrule.calibration import texts
from ferrule.calibration.folders import ModelFolder, model_folder
from ferrule.calibration.pieces import for_every_row
from ferrule.calibration.subject import Subject
from ferrule.convert.conversion import write_converted
from ferrule.convert.plan import Request, make_plan
from ferrule.convert.source import Source
from ferrule.formats.file_types import file_type
from ferrule.formats.reals import real_type
from ferrule.graph.nodes import Graph

_MORE_ROOM = "Make room, lower --tokens, or set FERRULE_HOME to a folder on another disk."


@dataclass(frozen=True)
class Workshop:
    source: Source
    opened: Opened
    folder: ModelFolder
    threads: int

    @cached_property
    def graph(self) -> Graph:
        return for_every_row(self.opened.graph)

    def subject(self, text: str | None, tokens: int) -> tuple[Subject, Path]:
        """Without a text, the model writes one. Also gives the folder for what is measured on it."""
        size, generates = min(texts.WINDOW, self.opened.settings.context), self.opened.use == "generate"
        count = max(tokens // size, 1)
        if text is not None:
            closing = [] if generates else self.opened.tokenizer.closing
            found = windows_of(self.opened.tokenizer, text, size - len(closing), "Add text.")
            windows = np.array([window + closing for window in texts.spread_over(found, count)], np.int32)
        elif generates:
            windows = self._written(size, count)
        else:
            raise Error(f"{self.source.files[0]} does not generate text, so it needs some to be given: --text FILE.")
        return Subject(self.graph, generates, windows, self.threads), self.folder.for_text(windows.tolist())

    def run(self, label: str, steps: Iterable[Step], disk_bytes: int = 0) -> None:
        self.folder.begin()
        place = self.folder.path.parent
        if 0 < (free := shutil.disk_usage(place).free) < disk_bytes:  # some file systems always report none
            raise Error(
                f"Calibrating needs {disk_bytes / 1e9:.1f} GB in {place}, of {free / 1e9:.1f} free. {_MORE_ROOM}"
            )
        try:
            run_steps(label, steps)
        except OSError as error:
            raise Error(
                f"Calibrating stopped in {place}: {error.strerror or error}. The same command resumes."
            ) from error

    def _written(self, size: int, count: int) -> NDArray[np.int32]:
        path = self.folder.path / "written.npy"
        windows = np.load(path).tolist() if path.exists() else []

        def write() -> None:
            windows.extend(texts.written_windows(llm, size, len(windows)))
            with atomic_write(path) as file:
                np.save(file, np.array(windows, np.int32))

        if len(windows) < count:
            with LLM(self.opened.settings.file.path, "cpu", self.threads, idle_tokens=0) as llm:
                self.run("Writing a text", [Step(1, write) for _ in range(len(windows), count, texts.TOGETHER)])
        return np.array(windows[:count], np.int32)


def refuse_codec(source: Source) -> None:
    if source.codec_matrices is not None:
        raise Error(f"{source.files[0]} is an audio codec. Only language models are calibrated.")


@contextlib.contextmanager
def open_workshop(source: Source, output: Path | None, threads: int) -> Iterator[Workshop]:
    refuse_codec(source)
    with (
        model_folder(source.files, output and output.resolve()) as folder,
        threadpool_limits(threads),
        open_model(_runnable(source, folder.copy, threads), None, None) as opened,
    ):
        yield Workshop(source, opened, folder, threads)


def _runnable(source: Source, copy: Path, threads: int) -> Path:
    if source.stored:
        return source.files[0]
    if not copy.exists():
        own = real_type(source.tensors["token_embd.weight"].read(0, 1).dtype)
        plan = make_plan(source, Request(file_type(own.name if own else "F32")))
        write_converted(source, plan, copy, "Reading the checkpoint", threads)
    return copy
