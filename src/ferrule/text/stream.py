"""Tokens to text as they are generated, up to a stop string."""

import bisect
import codecs
import re
from collections.abc import Mapping, Sequence

from ferrule.base.errors import Error
from ferrule.text.tokenizer import Tokenizer

MAX_STOPS = 256
MAX_STOP_LENGTH = 4096


class TextStream:
    """One reply. Joined, its pieces are the decoded text without control tokens, cut before the first stop string.

    `continues` says that the tokens carry on from raw text, so that a space at their start is a real one. `signs` are
    what some control tokens are to show as.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), *, continues: bool, signs: Mapping[int, str] | None = None
    ) -> None:
        self.stops = Stops(stop)
        self._tokenizer, self._signs = tokenizer, {} if signs is None else signs
        self._stop_ids = {tokenizer.controls.ids.get(text): text for text in self.stops.strings}
        self._spaced = tokenizer.vocabulary.space_first and not continues
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def stopped(self) -> bool:
        return self.stops.matched is not None

    def push(self, token: int) -> str:
        """The text that is safe to show now: whole characters that cannot be the start of a stop string."""
        if self.stopped:
            return ""
        if token in self._stop_ids:
            rest = self.flush()
            self.stops.matched = self.stops.matched or self._stop_ids[token]
            return rest
        if token not in self._signs and self._tokenizer.is_silent(token):
            return ""
        piece, self._spaced = self._tokenizer.spell(token, self._spaced)
        if token in self._signs:
            return self.stops.release(self._decoder.decode(b"", final=True) + self._signs[token])
        return self.stops.release(self._decoder.decode(piece))

    def flush(self) -> str:
        """Whatever was held back, once the reply has ended."""
        return self.stops.release(self._decoder.decode(b"", final=True)) + self.stops.flush()


class Stops:
    """Cuts a text, which comes in pieces, before the first stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.strings = _checked_stops(stop)
        self.matched: str | None = None
        self._stop_opening = re.compile("|".join({re.escape(text[0]) for text in self.strings}) or "(?!)")
        self._held = ""

    def flush(self) -> str:
        rest, self._held = self._held, ""
        return rest

    def release(self, fresh: str) -> str:
        if self.matched is not None:
            return ""
        text, self._held = self._held + fresh, ""
        if not self.strings or not self._stop_opening.search(text):
            return text
        # The stop string that ends first wins, so the result does not depend on where tokens divide the text.
        if matches := [(start + len(stop), start) for stop in self.strings if (start := text.find(stop)) >= 0]:
            end, start = min(matches)
            self.matched = text[start:end]
            return text[:start]
        for opening in self._stop_opening.finditer(text):
            tail = text[opening.start() :]
            nearest = bisect.bisect_left(self.strings, tail)
            if nearest < len(self.strings) and self.strings[nearest].startswith(tail):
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
