"""Reading text that is still being written.

Each method is a generator, which yields until it has seen enough to decide. So a parser that is built from them gives
the same result however the text is cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text does not go on as a call must."""


class Finished(Exception):
    """Nothing more is wanted of the reply."""


class Scanner:
    def __init__(self) -> None:
        self.ahead = ""
        self.ended = False
        self._passed: list[str] = []

    def passed(self) -> str:
        """What was read since the last call of this."""
        text, self._passed = "".join(self._passed), []
        return text

    def advance(self, count: int) -> str:
        text, self.ahead = self.ahead[:count], self.ahead[count:]
        self._passed.append(text)
        return text

    def put_back(self, text: str) -> None:
        """The last text that was read."""
        self._passed, self.ahead = [self.passed().removesuffix(text)], text + self.ahead

    def peek(self, count: int = 1) -> Reading[str]:
        """Fewer characters only at the end."""
        while len(self.ahead) < count and not self.ended:
            yield
        return self.ahead[:count]

    def sees(self, literal: str) -> Reading[bool]:
        while len(self.ahead) < len(literal) and literal.startswith(self.ahead) and not self.ended:
            yield
        return self.ahead.startswith(literal)

    def take(self, literal: str) -> Reading[bool]:
        if found := (yield from self.sees(literal)):
            self.advance(len(literal))
        return found

    def expect(self, literal: str) -> Reading[None]:
        """White space around it does not count."""
        yield from self.run(SPACE)
        if not (yield from self.take(literal.strip())):
            raise Malformed

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """`pattern` is a class of characters and a star."""
        parts = []
        while True:
            match = pattern.match(self.ahead)
            parts.append(self.advance(match.end() if match else 0))
            if self.ahead or self.ended:
                return "".join(parts)
            yield

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Pass text on up to the first marker, which is read and returned. None at the end."""
        while True:
            start, marker = self._first(markers)
            if start:
                sink(self.advance(start))
            if marker:
                return self.advance(len(marker))
            if self.ended:
                return None
            yield

    def gather(self, markers: Sequence[str]) -> Reading[tuple[str, str | None]]:
        parts: list[str] = []
        marker = yield from self.until(markers, parts.append)
        return "".join(parts), marker

    def _first(self, markers: Sequence[str]) -> tuple[int, str]:
        """Where the first marker starts or may yet start, and the marker if it is whole. None begins another."""
        text = self.ahead
        first = len(text), ""
        for marker in markers:
            start = text.find(marker[0], 0, first[0] + 1)
            while start >= 0:
                if (whole := text.startswith(marker, start)) or (not self.ended and marker.startswith(text[start:])):
                    first = start, marker if whole else ""
                    break
                start = text.find(marker[0], start + 1, first[0] + 1)
        return first
