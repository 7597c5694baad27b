"""A call's arguments, in any notation, to JSON as they are read."""

import json
import re
from collections.abc import Callable

from ferrule.text.dialects import END_FUNCTION, END_PARAMETER, GEMMA_QUOTE, PARAMETER
from ferrule.text.messages import MAX_DEPTH
from ferrule.text.scanner import SPACE, Malformed, Reading, Scanner, Sink
from ferrule.text.schemas import Schema, is_free_text, text_choices, type_name, types_of

_WORD = re.compile(r"[\w+.-]*")
_KEY = re.compile(r"[^\s:=,(){}\[\]<\ud800-\udfff]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_DIGITS_AFTER = {"x": 2, "u": 4, "U": 8}


def is_bare_key(key: str) -> bool:
    return bool(key) and key[0] not in "\"'" and bool(_KEY.fullmatch(key))


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return quoted(text)[1:-1]


class Values:
    """JSON, Python's literals and Gemma's are near enough for one reader, which so forgives a model that mixes them.

    `raw_quote` is Gemma's, as it appears in the text.
    """

    def __init__(self, scanner: Scanner, raw_quote: str) -> None:
        self._scanner, self._raw_quote = scanner, raw_quote

    def value(self, sink: Sink, depth: int = 0) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.run(SPACE)
        if depth > MAX_DEPTH:
            raise Malformed
        if (yield from scanner.take("{")):
            yield from self.members(sink, "}", depth)
        elif (yield from scanner.take("[")):
            yield from self._items(sink, "[]", "]", lambda: self.value(sink, depth + 1))
        elif not (yield from self._string(sink)):
            word = yield from scanner.run(_WORD)
            if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
                scanner.put_back(word)
                raise Malformed
            sink(_CONSTANTS.get(word, word))

    def members(self, sink: Sink, end: str, depth: int = 0) -> Reading[None]:
        """An object, or the keywords of a Python call, after the opening bracket."""

        def member() -> Reading[None]:
            yield from self.key(sink)
            sink(": ")
            yield from self.value(sink, depth + 1)

        return self._items(sink, "{}", end, member)

    def key(self, sink: Sink) -> Reading[None]:
        """With the sign that follows it."""
        scanner = self._scanner
        if not (yield from self._string(sink)):
            if not (key := (yield from scanner.run(_KEY))):
                raise Malformed
            sink(quoted(key))
        yield from scanner.run(SPACE)
        if not ((yield from scanner.take(":")) or (yield from scanner.take("="))):
            raise Malformed

    def _items(self, sink: Sink, brackets: str, end: str, item: Callable[[], Reading[None]]) -> Reading[None]:
        scanner, comma = self._scanner, ""
        sink(brackets[0])
        yield from scanner.run(SPACE)
        while not (yield from scanner.take(end)):
            sink(comma)
            yield from item()
            yield from scanner.run(SPACE)
            if not (yield from scanner.sees(end)):
                yield from scanner.expect(",")
                yield from scanner.run(SPACE)
            comma = ", "
        sink(brackets[1])

    def _string(self, sink: Sink) -> Reading[bool]:
        for quote in ('"', "'", self._raw_quote):
            if (yield from self._scanner.take(quote)):
                break
        else:
            return False
        sink('"')
        ends = [quote] if quote == self._raw_quote else [quote, "\\"]
        while (end := (yield from self._scanner.until(ends, lambda text: sink(_escaped(text))))) != quote:
            if end is None:
                raise Malformed
            sink((yield from self._escape()))
        sink('"')
        return True

    def _escape(self) -> Reading[str]:
        """What follows a backslash, as JSON writes it. As in Python, an unknown escape keeps its backslash."""
        scanner = self._scanner
        letter = yield from scanner.peek()
        if letter and letter in "\"\\/bfnrt'":
            return scanner.advance(1) if letter == "'" else "\\" + scanner.advance(1)
        if count := _DIGITS_AFTER.get(letter):
            digits = (yield from scanner.peek(1 + count))[1:]
            if re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits) and (code := int(digits, 16)) < 0x110000:
                scanner.advance(1 + count)
                return f"\\u{code:04x}" if 0xD800 <= code < 0xE000 else _escaped(chr(code))
        return "\\\\"


def tagged_arguments(scanner: Scanner, sink: Sink, parameters: Schema, *, enforced: bool) -> Reading[None]:
    """Strings are not quoted in this notation, so only the tool's schema tells "7" from 7."""
    properties, comma = parameters.get("properties", {}), ""
    ends = ["\n" + END_PARAMETER] if enforced else ["\n" + END_PARAMETER, END_PARAMETER]
    sink("{")
    yield from scanner.run(SPACE)
    while not (yield from scanner.take(END_FUNCTION)):
        yield from scanner.expect(PARAMETER)
        key, end = yield from scanner.gather([">"])
        sink(f"{comma}{quoted(key)}: ")
        if enforced or not (yield from scanner.sees(ends[0])):
            yield from scanner.take("\n")
        schema = properties.get(key)
        types, comma = types_of(schema, parameters), ", "
        in_json = enforced and not is_free_text(schema) and not text_choices(schema)
        if types == {"string"} and not in_json:
            sink('"')
            end = yield from scanner.until(ends, lambda text: sink(_escaped(text)))
            sink('"' if end else "")
        else:
            text, end = yield from scanner.gather(ends)
            sink(text if in_json or not end else _typed(text, types))
        if not end:
            raise Malformed
        yield from scanner.run(SPACE)
    sink("}")


def _typed(text: str, types: set[str]) -> str:
    """The literal that the text spells, unless the schema would rather have a string."""
    scanner, parts = Scanner(), list[str]()
    scanner.ahead, scanner.ended = text.strip(), True
    try:
        next(Values(scanner, GEMMA_QUOTE).value(parts.append), None)
        name = type_name(json.loads("".join(parts)))
    except (Malformed, ValueError):
        return quoted(text)
    wanted = "string" not in types or name in types or (name == "integer" and "number" in types)
    return "".join(parts) if wanted and name != "string" and not scanner.ahead else quoted(text)
