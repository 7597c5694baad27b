"""Keeping the markers that a message quotes from being taken for the template's."""

import json
import re

from ferrule.base.errors import Error
from ferrule.text.markers import Markers

# Rare ideographs: printable, caseless and not white space, so a template's string operations leave them alone.
_STAND_INS = range(0x20000, 0x2A6D7)
_ESCAPED_PAIR = re.compile(r"\\(ud8\w\w)\\{1,2}(ud\w\w\w)")


class Disguise:
    """Swaps the first character of each quoted marker for one that occurs nowhere else, and back.

    Lengths do not change, so a template trims, slices and splits the text as it would the original.
    """

    def __init__(self, *everything: object) -> None:
        """`everything` is what the prompt is made of."""
        self._everything = everything
        self._stand_ins: dict[str, str] = {}

    def apply(self, markers: Markers, text: str) -> str:
        pieces: list[str] = []
        end = 0
        for start, _ in markers.find(text, overlapping=True):
            pieces += (text[end:start], self._stand_in(text[start]))
            end = start + 1
        return "".join(pieces) + text[end:]

    def remove(self, text: str) -> str:
        for original, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, original).replace(_json_escaped(stand_in), _json_escaped(original))
        return text

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            # In JSON a character and its escape read alike, so one search rules out both.
            taken = set(_ESCAPED_PAIR.findall(json.dumps([self._everything, self._stand_ins])))
            for candidate in map(chr, _STAND_INS):
                if tuple(_json_escaped(candidate).split("\\")[1:]) not in taken:
                    self._stand_ins[character] = candidate
                    break
            else:
                raise Error("These messages quote a control token and hold every rare ideograph. Remove either.")
        return self._stand_ins[character]


def _json_escaped(character: str) -> str:
    return json.dumps(character)[1:-1]
