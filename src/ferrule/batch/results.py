"""The file of results, which is also all that a job needs to resume.

Each line's id holds the format's version, the model's digest and the row's. A line is appended when its row ends.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
from pydantic_core import from_json

from ferrule.base.errors import Error
from ferrule.batch.ledger import Ledger
from ferrule.batch.rows import Outcome

FORMAT_VERSION = 1
_OPENING = b'{"id":"batch_req_v'
_ID = re.compile(r"batch_req_v(\d{1,9})_([^_]*)_?(.*)")
_LINE = b'{"id":"%s","custom_id":%s,"response":%s,"error":%s}\n'
_RESPONSE = b'{"status_code":200,"request_id":"%s","body":%s}'


class _Earlier(NamedTuple):
    version: int
    model: str
    row: str
    custom_id: object
    failed: bool


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system lets go of it when the process ends, however it ends."""
    try:
        held = filelock.FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise Error(f"Another `ferrule batch` is writing {path}. Let it end, or choose another OUT.") from None
    with held:
        yield


class Results:
    """`model` is its digest. The file must be `locked`."""

    def __init__(self, path: Path, ledger: Ledger, model: str) -> None:
        self._path, self._ledger, self._model = path, ledger, model

    def resume(self, is_whole: Callable[[bytes], bool]) -> int:
        """Keep what has succeeded, and tell how many rows that is. A file that is not this job's is left as it is."""
        self._path.touch()
        kept = 0
        for start, earlier in self._read():
            if earlier.version != FORMAT_VERSION:
                raise self._foreign(f"is in version {earlier.version} of the format", "Upgrade Ferrule")
            if earlier.failed:
                continue
            if earlier.model != self._model:
                raise self._foreign(
                    "holds the results of another model, or of other adapters or --codebooks", "Name the same"
                )
            if not (work := self._ledger.find(earlier.row)):
                cause = f"holds a result for {earlier.custom_id!r:.80}, which the input lacks or has changed since"
                raise self._foreign(cause, "Give the same input, or delete that line")
            if not self._ledger.has_result(work.number) and is_whole(work.content):
                self._ledger.place(work.number, start)
                kept += 1
        self.put_in_order()
        return kept

    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[Outcome], None]]:
        def append(outcome: Outcome) -> None:
            self._ledger.place(outcome.number, file.tell())
            file.write(self._line(outcome))
            file.flush()

        with self._path.open("ab") as file:
            yield append

    def put_in_order(self) -> None:
        """Write the file again, with the lines that the ledger knows, in the order of the input."""
        temporary = self._path.with_name(f".{self._path.name}.partial")  # a fixed name, so that kills leave only one
        try:
            with self._path.open("rb") as old, temporary.open("wb") as new:
                shutil.copymode(self._path, temporary)
                for number, start in self._ledger.places():
                    old.seek(start)
                    self._ledger.place(number, new.tell())
                    new.write(_bare(old.readline()) + b"\n")
                new.flush()
                os.fsync(new.fileno())
            temporary.replace(self._path)
        finally:
            temporary.unlink(missing_ok=True)

    def _line(self, outcome: Outcome) -> bytes:
        digest, custom_id = self._ledger.name(outcome.number)
        key = f"batch_req_v{FORMAT_VERSION}_{self._model}_{digest}".encode()
        if outcome.failed:  # equal rows can fail, and ids must differ
            error = b'%s,"line":%d}' % (outcome.json[:-1], outcome.number)
            return _LINE % (b"%s_%d" % (key, outcome.number), custom_id, b"null", error)
        return _LINE % (key, custom_id, _RESPONSE % (digest.encode(), outcome.json), b"null")

    def _read(self) -> Iterator[tuple[int, _Earlier]]:
        with self._path.open("rb") as file:
            start = 0
            for number, line in enumerate(file, 1):
                if earlier := _earlier(_bare(line)):
                    yield start, earlier
                elif _bare(line) and not _is_torn(line if start == 0 else line.rstrip(b"\0")):  # a power cut's zeros
                    raise self._foreign(f"exists, and its line {number:,} is no result of `ferrule batch`", "Move it")
                start += len(line)

    def _foreign(self, cause: str, remedy: str) -> Error:
        return Error(f"{self._path} {cause}. {remedy}, or choose another OUT. It was not changed.")


def _bare(line: bytes) -> bytes:
    return line.removeprefix(b"\xef\xbb\xbf").strip()


def _earlier(line: bytes) -> _Earlier | None:
    with contextlib.suppress(ValueError):
        match from_json(line):
            case {"id": str(key), "custom_id": custom_id, "response": response} if parts := _ID.fullmatch(key):
                return _Earlier(int(parts[1]), parts[2], parts[3], custom_id, response is None)
    return None


def _is_torn(line: bytes) -> bool:
    return not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)])
