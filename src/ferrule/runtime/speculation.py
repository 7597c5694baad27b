"""Guessing a reply's next tokens from what its own history did the last time.

A guess only chooses which rows are computed early. Each token is still sampled from its own logits, so the reply is
the one that no guessing would give.
"""

from ferrule.runtime.task import Guesser

_KEY_TOKENS = 3
_LONGEST_LOOK_BACK = 32


class Lookup:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}  # some tokens -> the position that last came after them
        self._indexed = _KEY_TOKENS
        self._source = 0  # of the last guess's next token, if the reply is still following it
        self._doubt = 1  # grows with each guess that fails early
        self._guessed = False

    def draft(self, tokens: list[int], room: int, model: Guesser | None) -> list[int]:
        """The longer the reply has been repeating something, the more is guessed. Elsewhere, `model` is asked."""
        if room < 2:  # as in every wide batch, where looking would cost each token and gain nothing
            self._guessed = False
            return model(tokens, room) if model else []
        for position in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[position - _KEY_TOKENS : position])] = position
        self._indexed = max(len(tokens), self._indexed)
        places = (self._source, self._followers.get(tuple(tokens[-_KEY_TOKENS:]), 0))
        self._source = source = max(places, key=lambda place: _agreement(tokens, place))
        length = min(_agreement(tokens, source) - _KEY_TOKENS - self._doubt, room)
        self._guessed = length >= 2
        if not self._guessed:
            return model(tokens, room) if model else []
        period = tokens[source : source + length]  # shorter where the reply repeats its own end
        return (period * length)[:length]

    def note(self, drafted: int, added: int) -> None:
        """A step with a draft of that length added that many tokens."""
        self._source += added
        if drafted and self._guessed:
            self._doubt = max(self._doubt - 1, 0) if 2 * (added - 1) >= drafted else min(self._doubt + 2, 24)


def _agreement(tokens: list[int], place: int) -> int:
    """How many tokens before `place` are the same as those at the end."""
    if place >= len(tokens):
        return 0
    most = min(place, _LONGEST_LOOK_BACK)
    return next((back for back in range(most) if tokens[place - 1 - back] != tokens[-1 - back]), most)
