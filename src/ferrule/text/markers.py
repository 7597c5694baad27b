"""Finding the tokens that are matched whole, before any merging: control tokens and added ones."""

import re
from collections.abc import Iterator, Mapping

Part = str | int  # plain text, or a token


class Markers:
    """A set of texts with their ids.

    A pattern finds only their openings: some models have thousands, too many to compile or try as alternatives.
    """

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = {text: token for text, token in ids.items() if text}
        self._lengths: dict[str, list[int]] = {}
        for first, length in sorted({(text[0], len(text)) for text in self.ids}, reverse=True):
            self._lengths.setdefault(first, []).append(length)
        self._opening = re.compile("|".join({re.escape(text[:2]) for text in self.ids}) or "(?!)")

    def find(self, text: str, *, overlapping: bool = False) -> Iterator[tuple[int, str]]:
        """Each marker's position and text, from the left; the longest where several start together."""
        position = 0
        while opening := self._opening.search(text, position):
            start = opening.start()
            position = start + 1
            for length in self._lengths[text[start]]:
                if (marker := text[start : start + length]) in self.ids:
                    yield start, marker
                    position = start + (1 if overlapping else len(marker))
                    break

    def split(self, text: str) -> list[Part]:
        """The markers' ids and the text between them, which is never empty."""
        parts: list[Part] = []
        end = 0
        for start, marker in self.find(text):
            parts += (text[end:start], self.ids[marker])
            end = start + len(marker)
        return [part for part in (*parts, text[end:]) if part != ""]
