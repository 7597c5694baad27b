"""What passes between a job's input, its workers and its results."""

from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

from ferrule.server.errors import as_refusal
from ferrule.server.transport import dumps


class Row(NamedTuple):
    """One request or recording. Its `content` is all that a worker needs, and tells it from every other row."""

    number: int  # a request's line
    custom_id: str | int | None
    content: bytes
    claim: str = ""  # what no two rows may share: a request's custom_id, or the file that a recording becomes
    prefix: bytes = b""  # rows run in the order of this
    fault: Exception | None = None  # why it cannot run


class Work(NamedTuple):
    number: int
    content: bytes


class Outcome(NamedTuple):
    number: int
    failed: bool
    json: bytes  # the response's body, or the error


Worker = Callable[[Iterable[Work]], Generator[Outcome, None, None]]  # in any order, and reading only a little ahead


def failure(number: int, error: Exception) -> Outcome:
    refusal = as_refusal(error)
    code = refusal.code or ("invalid_request" if refusal.status < 500 else "server_error")
    return Outcome(number, True, dumps({"code": code, "message": spelled(str(refusal)), "param": refusal.param}))


def spelled(text: str) -> str:
    """A file's name need not be Unicode, and JSON must."""
    return text.encode(errors="backslashreplace").decode()
