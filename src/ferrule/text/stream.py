"""Tokens to text as they are generated, up to a stop string."""

import bisect
import codecs
import re
from collections.abc import Sequence

from ferrule.base.errors import Error
from ferrule.text.tokenizer import Tokenizer

MAX_STOPS = 256
MAX_STOP_LENGTH = 4096


class TextStream:
    """One reply. Joined, its pieces are the decoded text without control tokens, cut before the first stop string.

    `continues` says that the tokens carry on from raw text, so that a space at their start is a real one.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), *, continues: bool) -> None:
        self.stop_string: str | None = None  # the one that has ended the reply
        self._tokenizer = tokenizer
        self._stops = _checked_stops(stop)
        self._stop_ids = {tokenizer.controls.ids.get(text): text for text in self._stops}
        self._stop_opening = re.compile("|".join({re.escape(text[0]) for text in self._stops}) or "(?!)")
        self._spaced = tokenizer.vocabulary.space_first and not continues
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int) -> str:
        """The text that is safe to show now: whole characters that cannot be the start of a stop string."""
        if self.stopped:
            return ""
        if self._tokenizer.is_silent(token):
            if token not in self._stop_ids:
                return ""
            rest = self.flush()
            self.stop_string = self.stop_string or self._stop_ids[token]
            return rest
        piece, self._spaced = self._tokenizer.spell(token, self._spaced)
        return self._release(self._decoder.decode(piece))

    def flush(self) -> str:
        """Whatever was held back, once the reply has ended."""
        if self.stopped:
            return ""
        rest = self._release(self._decoder.decode(b"", final=True)) + self._held
        self._held = ""
        return rest

    def _release(self, fresh: str) -> str:
        text, self._held = self._held + fresh, ""
        if not self._stops or not self._stop_opening.search(text):
            return text
        # The stop string that ends first wins, so the result does not depend on where tokens divide the text.
        if matches := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(matches)
            self.stop_string = text[start:end]
            return text[:start]
        for opening in self._stop_opening.finditer(text):
            tail = text[opening.start() :]
            nearest = bisect.bisect_left(self._stops, tail)
            if nearest < len(self._stops) and self._stops[nearest].startswith(tail):
                self._held = tail
                return text[: opening.start()]
        return text


def _checked_stops(stop: Sequence[str]) -> list[str]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) and text for text in stops):
        raise Error("Stop strings must be a list of strings, none of them empty.")
    if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stops):
        raise Error(f"Give at most {MAX_STOPS} stop strings, of at most {MAX_STOP_LENGTH:,} characters each.")
    return sorted(stops)
