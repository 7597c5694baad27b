"""Reading the tool calls in a reply."""

import contextlib
import json
import re
import secrets
from collections.abc import Callable

from ferrule.text.arguments import Values, tagged_arguments
from ferrule.text.dialects import GEMMA_QUOTE, Notation
from ferrule.text.form import Form
from ferrule.text.messages import parsed_object
from ferrule.text.scanner import SPACE, Finished, Malformed, Reading, Scanner
from ferrule.text.signs import Signs
from ferrule.text.tools import NAME, ToolCallDelta

_CLOSERS = re.compile(r"[\s\]}]*")
_CUT_ID = re.compile(r'\s*,\s*("i?d?"?:?\s*"?\w*)?')  # after a call's arguments
_BRACKETS = {Notation.JSON: "{}", Notation.GEMMA: "{}", Notation.PYTHON: "()"}


class Calls:
    """A call is announced once its name is known. If it then goes wrong, the rest of its text joins its arguments."""

    def __init__(self, scanner: Scanner, signs: Signs, form: Form, send: Callable[[ToolCallDelta], object]) -> None:
        self._scanner, self._signs, self._form, self._send = scanner, signs, form, send
        self._tools, dialect = form.toolbox.tools, form.dialect
        markup = dialect.opening, dialect.closing, dialect.between, dialect.own_id, GEMMA_QUOTE
        self.opening, self._closing, self._between, self._own_id, quote = map(signs.of if self._tools else str, markup)
        self._values = Values(scanner, quote)
        self._arguments: list[list[str]] = []  # of each call
        self._open = False

    @property
    def count(self) -> int:
        return len(self._arguments)

    @property
    def whole(self) -> bool:
        return bool(self._arguments) and all(parsed_object("".join(each)) is not None for each in self._arguments)

    def read(self, *, opened: bool) -> Reading[str | None]:
        """Those that follow. Returns what was read and turned out to be none, or None if all went well.

        Unless the dialect's marker `opened` them, only the name of a known tool makes a call.
        """
        scanner = self._scanner
        scanner.passed()
        try:
            yield from self._group(opened)
        except Malformed:
            if not self._open:
                rest = scanner.passed()
                return None if self.count and _CUT_ID.fullmatch(rest + scanner.ahead) and scanner.ended else rest
            yield from scanner.until([self._closing or self.opening], self.add)
            self.end()
            return None
        yield from scanner.run(_CLOSERS)
        if not (yield from scanner.take(self._closing)) and self._closing.startswith(scanner.ahead):
            scanner.advance(len(self._closing))  # the reply was cut within it
        yield from scanner.run(SPACE)
        return None

    def begin(self, name: str, opened: bool = True) -> None:
        if name not in self._tools and not (opened and name and NAME.fullmatch(name)):
            raise Malformed
        self._send(ToolCallDelta(self.count, f"call_{secrets.token_hex(12)}", name))
        self._arguments.append([])
        self._open = True

    def add(self, fragment: str) -> None:
        if fragment := self._signs.spelled(fragment):
            self._arguments[-1].append(fragment)
            self._send(ToolCallDelta(self.count - 1, arguments=fragment))

    def end(self) -> None:
        self._open = False
        self._scanner.passed()
        if not self._form.toolbox.parallel:
            raise Finished

    def _group(self, opened: bool) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.run(SPACE)
        if (yield from scanner.take("[")) and opened:
            yield from scanner.run(SPACE)
            if (yield from scanner.sees("]")):
                return
        while True:
            yield from (self._wrapped if self._form.dialect.wrapped else self._named)(opened)
            yield from scanner.run(SPACE)
            more = (yield from scanner.take(",")) or (yield from scanner.take(";"))
            yield from scanner.run(SPACE)
            if not ((more and not (yield from scanner.sees("]"))) or (yield from scanner.sees("{"))):
                return

    def _named(self, opened: bool) -> Reading[None]:
        scanner, dialect = self._scanner, self._form.dialect
        yield from scanner.expect(dialect.before)
        name = yield from scanner.run(NAME)
        if self._own_id and (yield from scanner.take(self._own_id)):
            yield from scanner.run(NAME)
        yield from scanner.expect(self._between)
        if brackets := _BRACKETS.get(dialect.notation):
            yield from scanner.expect(brackets[0])
            self.begin(name, opened)
            yield from self._values.members(self.add, brackets[1])
        else:
            self.begin(name, opened)
            parameters = self._tools[name].parameters if name in self._tools else {}
            yield from tagged_arguments(scanner, self.add, parameters, enforced=self._form.enforced)
        self.end()

    def _wrapped(self, opened: bool) -> Reading[None]:
        """The members may come in any order, but the arguments stream only if they follow the name."""
        scanner, members, before = self._scanner, dict[str, str](), self.count
        yield from scanner.expect("{")
        while not members or (yield from scanner.take(",")):
            key, value = list[str](), list[str]()
            yield from scanner.run(SPACE)
            yield from self._values.key(key.append)
            member = "".join(key).strip('"').replace("parameters", "arguments")
            if member not in ("name", "arguments", "type", "id") or member in members:
                raise Malformed
            yield from scanner.run(SPACE)
            if member == "arguments" and "name" in members and (yield from scanner.sees("{")):
                self.begin(members["name"][1:-1], opened)
                yield from self._values.value(self.add)
                self.end()
            else:
                yield from self._values.value(value.append)
            members[member] = "".join(value)
            yield from scanner.run(SPACE)
        closed = yield from scanner.take("}")
        if self.count == before:
            if not closed or not members.get("name", "").startswith('"') or not (opened or "arguments" in members):
                raise Malformed
            self.begin(members["name"][1:-1], opened)
            self.add(_unquoted(members.get("arguments", "null")))
            self.end()


def _unquoted(arguments: str) -> str:
    """Some models put the arguments in a string, as OpenAI's API does."""
    with contextlib.suppress(ValueError):
        if (value := json.loads(arguments)) is None or (isinstance(value, str) and parsed_object(value) is not None):
            return value or "{}"
    return arguments
