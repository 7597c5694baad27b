"""Writing grammars in llguidance's form of Lark."""

import json
from typing import Any

from ferrule.text.markers import Markers
from ferrule.text.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
# White space is bounded, or a model that is kept from what it wants to say can write nothing else for ever.
INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    """Its methods return expressions, and keep the rules that those need."""

    def __init__(self, controls: Markers) -> None:
        self._controls = controls
        self._rules: dict[tuple[str, str], str] = {}
        self._nested: list[dict[str, Any]] = []

    def rule(self, body: str, attribute: str = "") -> str:
        return self._rules.setdefault((attribute, body), f"r{len(self._rules)}")

    def markup(self, text: str) -> str:
        """With its control tokens as such."""
        return " ".join(
            literal(part) if isinstance(part, str) else f"<[{part}]>" for part in self._controls.split(text)
        )

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker's first occurrence."""
        if marker in self._controls.ids:
            return self.rule(f"{ANY_TEXT} {self.markup(marker)}")
        return self.rule(f"{ANY_TEXT} {literal(marker)}", "[lazy]")

    def json(self, schema: Schema, spacing: dict[str, Any]) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": spacing}, ensure_ascii=False))

    def nested(self, lark: str) -> str:
        """A whole grammar, whose names stay its own."""
        self._nested.append({"name": f"nested{len(self._nested)}", "lark_grammar": lark})
        return f"@nested{len(self._nested) - 1}"

    def grammar(self, start: str) -> str:
        rules = [f"start: {start}", *(f"{name}{attribute}: {body}" for (attribute, body), name in self._rules.items())]
        return json.dumps({"grammars": [{"name": "reply", "lark_grammar": "\n".join(rules)}, *self._nested]})


def literal(text: str) -> str:
    return json.dumps(text)


def either(*choices: str) -> str:
    return f"({' | '.join(choices)})"
