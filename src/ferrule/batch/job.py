"""A job from start to end: which rows are left, who works on them, and where their results go."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ferrule import gguf
from ferrule.api.codec import Codec
from ferrule.base.errors import Error
from ferrule.batch.ledger import open_ledger
from ferrule.batch.recordings import codes_name, read_recordings, recording_worker
from ferrule.batch.request_file import read_requests
from ferrule.batch.requests import request_worker
from ferrule.batch.results import Results, locked
from ferrule.batch.rows import Outcome, Worker
from ferrule.convert.adapters import ControlVector, LoRA
from ferrule.server.descriptions import is_codec, use_of
from ferrule.server.settings import Settings
from ferrule.store.resolve import locate

_RESULTS = "results.jsonl"  # in a folder of codes


@dataclass(frozen=True)
class Job:
    settings: Settings  # with one model
    source: Path
    output: Path
    is_audio: bool
    codebooks: int | None = None

    @property
    def results(self) -> Path:
        return self.output / _RESULTS if self.is_audio else self.output

    @property
    def adapters(self) -> list[LoRA | ControlVector]:
        return [each if isinstance(each, LoRA | ControlVector) else LoRA(each) for each in self.settings.adapters]

    def model_digest(self) -> str:
        """Of all that makes the model what it is, and the same on every machine."""
        model = locate(self.settings.models[0])
        with gguf.open(model.path) as file:
            paths = [*(stamp.path for stamp in file.stamps), *model.adapters]
        strengths = [repr(replace(each, path="")) for each in self.adapters]
        for path in (Path(each.path).expanduser() for each in self.adapters):
            paths += sorted(path.glob("adapter_*")) if path.is_dir() else [path]
        if use_of(model) != "unknown" and is_codec(model) != self.is_audio:
            wanted = "a codec, so IN must be a folder of audio" if is_codec(model) else "no codec, so IN must be a file"
            raise Error(f"{model.name} is {wanted}, and {self.source} is not.")
        digest = hashlib.sha256(json.dumps([asdict(model.preset), strengths, self.codebooks], sort_keys=True).encode())
        for path in paths:
            with path.open("rb") as weights:
                digest.update(hashlib.file_digest(weights, "sha256").digest())
        return digest.hexdigest()[:12]

    def worker(self) -> AbstractContextManager[Worker]:
        """In this process."""
        if not self.is_audio:
            return request_worker(self.settings)
        if self.adapters:
            raise Error("A codec takes no adapter.")
        codec = Codec(self.settings.models[0], self.settings.device, self.settings.threads)
        return recording_worker(codec, self.codebooks, self.source, self.output)

    def is_whole(self, content: bytes) -> bool:
        """Whether a row that has its line has all of its result."""
        return not self.is_audio or (self.output / codes_name(content)).is_file()


@dataclass
class Tally:
    rows: int
    earlier: int  # that had succeeded before this run
    succeeded: int = 0
    failed: int = 0
    first_failure: Outcome | None = None

    def count(self, outcome: Outcome) -> None:
        self.succeeded += not outcome.failed
        self.failed += outcome.failed
        if outcome.failed:
            self.first_failure = min(self.first_failure or outcome, outcome)


Staffing = Callable[[Job, str, int], AbstractContextManager[Worker]]  # from the model's digest and the rows left
Progress = Callable[[Tally], AbstractContextManager[Callable[[int], None]]]


def in_this_process(job: Job, model: str, rows: int) -> AbstractContextManager[Worker]:
    return job.worker()


def run(job: Job, staffing: Staffing, progress: Progress) -> Tally:
    _check_output(job)
    with open_ledger((read_recordings if job.is_audio else read_requests)(job.source)) as ledger:
        model = job.model_digest()
        with _claimed(job):
            results = Results(job.results, ledger, model)
            tally = Tally(ledger.count, results.resume(job.is_whole))
            if (left := tally.rows - tally.earlier) == 0:
                return tally
            with (
                staffing(job, model, left) as worker,
                results.appending() as append,
                progress(tally) as advance,
                contextlib.closing(worker(ledger.pending())) as outcomes,
            ):
                for outcome in itertools.chain(ledger.faults(), outcomes):
                    append(outcome)
                    tally.count(outcome)
                    advance(1)
            assert tally.succeeded + tally.failed == left
            results.put_in_order()
    return tally


def _check_output(job: Job) -> None:
    source, output = job.source, job.output
    if not output.parent.is_dir():
        raise Error(f"The folder {output.parent} does not exist. Create it first.")
    if not output.exists():
        return
    if output.samefile(source):
        raise Error(f"The output {output} is also the input. Choose another name.")
    if not (output.is_dir() if job.is_audio else output.is_file()):
        raise Error(f"OUT must be {'a folder' if job.is_audio else 'a regular file'}, as IN is, and {output} is not.")
    if job.is_audio and not job.results.exists() and any(output.glob("[!.]*")):
        raise Error(f"{output} holds other files, and no {_RESULTS} of an earlier run. Choose a new or empty folder.")


@contextlib.contextmanager
def _claimed(job: Job) -> Iterator[None]:
    job.results.parent.mkdir(exist_ok=True)
    with locked(job.results):
        yield
        if job.is_audio:
            for leftover in job.output.rglob(f".{'[0-9a-f]' * 16}.partial"):  # of a worker that was killed
                leftover.unlink()
