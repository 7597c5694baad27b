"""Control tokens within a reply's text."""

from ferrule.text.markers import Markers


class Signs:
    """Each is read as a lone surrogate, which no decoded text holds. So text that merely spells one stays text."""

    def __init__(self, controls: Markers) -> None:
        self.of_tokens: dict[int, str] = {}
        self._controls = controls
        self._spellings: dict[int, str] = {}

    def of(self, markup: str, *, shown: bool = True) -> str:
        """The markup as it will be read. `shown` is whether its tokens are spelled where they turn up out of place."""
        for _, marker in self._controls.find(markup):
            sign = self.of_tokens.setdefault(self._controls.ids[marker], chr(0xD800 + len(self.of_tokens)))
            self._spellings.setdefault(ord(sign), marker if shown else "")
        return "".join(part if isinstance(part, str) else self.of_tokens[part] for part in self._controls.split(markup))

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings) if self._spellings else text
