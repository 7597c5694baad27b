"""Reading JSON Lines in OpenAI's batch format."""

import contextlib
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, ClassVar

from pydantic import Field, StrictInt
from pydantic_core import from_json

from ferrule.base.errors import Error
from ferrule.batch.rows import Row
from ferrule.server.errors import Refusal
from ferrule.server.settings import MOST_BODY_BYTES
from ferrule.server.shapes import Neutral, Object, Shape, parse
from ferrule.server.transport import dumps

_EXAMPLE = '{"custom_id": "1", "body": {"messages": [{"role": "user", "content": "Hello"}]}}'
_CUSTOM_ID = re.compile(rb'"custom_id"\s{0,9}:\s{0,9}("(?:[^"\\]|\\.){0,1024}"|-?\d{1,30}(?![\d.]))')
_PROMPT_FIELDS = "tools", "instructions", "messages", "prompt", "query", "input"  # about as templates order them
_STRETCH = 128  # bytes


class Envelope(Shape):
    NEUTRAL: ClassVar[Neutral] = {"method": ("POST", "post")}

    custom_id: Annotated[str, Field(max_length=1024)] | StrictInt
    url: str = ""
    body: Object


def read_requests(path: Path) -> Iterator[Row]:
    """A file with no request at all is refused."""
    first, sound = None, False
    with path.open("rb") as file:
        for number, line in enumerate(_lines(file), 1):
            if line:
                yield (row := _row(number, line))
                first, sound = first or row, sound or not row.fault
    if not sound:
        cause = f" Line {first.number:,}: {first.fault}" if first else ""
        raise Error(f"{path} holds no requests.{cause} Each line must be like {_EXAMPLE}, in UTF-8.")


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """Of a line that is too long, only the start."""
    while line := file.readline(MOST_BODY_BYTES + 1):
        if len(line) <= MOST_BODY_BYTES:
            yield line.removeprefix(b"\xef\xbb\xbf").strip()  # files that were joined have a BOM each
            continue
        yield line
        while line and not line.endswith(b"\n"):
            line = file.readline(1 << 20)


def _row(number: int, line: bytes) -> Row:
    try:
        if len(line) > MOST_BODY_BYTES:
            raise Refusal(413, f"The line is longer than {MOST_BODY_BYTES:,} bytes, which is the limit.")
        envelope = parse(Envelope, line)
    except Error as error:
        return Row(number, _rescued_id(line), line, fault=error)
    return Row(number, envelope.custom_id, line, f"the custom_id {envelope.custom_id!r}", _prefix(envelope.body))


def _rescued_id(line: bytes) -> str | int | None:
    with contextlib.suppress(ValueError):
        return from_json(found[1]) if (found := _CUSTOM_ID.search(line)) else None
    return None


def _prefix(body: Object) -> bytes:
    """A checksum for each stretch of the prompt. Sorted by these, prompts that begin alike lie together."""
    text = dumps([body[name] for name in _PROMPT_FIELDS if name in body])
    return b"".join(zlib.crc32(text[end - _STRETCH : end]).to_bytes(4) for end in range(_STRETCH, len(text), _STRETCH))
