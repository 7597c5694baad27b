"""The grammar of a whole reply: any reasoning, and then the answer or the calls."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ferrule.base.errors import Error
from ferrule.text import gbnf
from ferrule.text.call_grammar import call_of, calls_after_opening
from ferrule.text.dialects import CHANNELS
from ferrule.text.form import Form
from ferrule.text.lark import ANY_TEXT, INDENTED, Lark, either
from ferrule.text.schemas import Schema, checked_schema, tightened
from ferrule.text.tokenizer import Tokenizer

_MOST_CHARACTERS = {"regex": 1 << 13, "grammar": 1 << 17}


class Structure(NamedTuple):
    """What an answer has to keep to."""

    name: str  # of the option
    rules: Schema | str  # a JSON Schema, or a grammar in Lark

    @staticmethod
    def of(schema: object, regex: object, grammar: object) -> "Structure | None":
        given = {"schema": schema, "regex": regex, "grammar": grammar}
        if len(given := {name: value for name, value in given.items() if value is not None}) > 1:
            raise Error(f"Give only one of {' and '.join(given)}.")
        if not given:
            return None
        name, value = given.popitem()
        if name == "schema":
            return Structure(name, tightened(checked_schema(value, "The schema")))
        if not isinstance(value, str) or len(value) > _MOST_CHARACTERS[name] or re.search("[\ud800-\udfff]", value):
            raise Error(f"{name} must be a string of at most {_MOST_CHARACTERS[name]:,} whole characters.")
        return Structure(name, _from_regex(value) if name == "regex" else gbnf.to_lark(value))

    def within(self, lark: Lark) -> str:
        return lark.nested(self.rules) if isinstance(self.rules, str) else lark.json(self.rules, INDENTED)


def reply_grammar(tokenizer: Tokenizer, form: Form, structure: Structure | None) -> str:
    lark, reasoning, dialect, toolbox = Lark(tokenizer.controls), form.reasoning, form.dialect, form.toolbox
    header = lark.markup(reasoning.answer) if reasoning and form.place != "answer" else ""
    choices = [f"{header} {structure.within(lark)}"] if structure and not toolbox.required else []
    if toolbox.tools:
        tools = [toolbox.tools[name] for name in toolbox.required or toolbox.tools]
        calls = lark.rule(calls_after_opening(lark, dialect, tools, toolbox.parallel))
        choices.append(f"({lark.markup(dialect.opening)}){'?' * dialect.usually_bare} {calls}")
        if not structure and not toolbox.required:
            if dialect.usually_bare:  # so nothing that could be taken for a call
                choices.append(r"/\s*([^\s{\[](?s:.*))?/" if form.place != "answer" else ANY_TEXT)
            elif reasoning is CHANNELS:
                choices.append(f"{header} {ANY_TEXT}")
            else:
                choices = [ANY_TEXT, f"{lark.text_until(dialect.opening)} {calls}"]
    start = either(*choices)
    if reasoning and (form.thinking or (form.thinks and form.place == "start")):
        thought = f"{lark.text_until(reasoning.closing)} {lark.markup(reasoning.gap)}"
        start = f"{thought} {start}" if form.thinking else f"({lark.markup(reasoning.opening)} {thought})? {start}"
    if tokenizer.vocabulary.space_first and form.place == "start":  # that space is no part of the reply
        start = f'" "? {start}'
    return lark.grammar(start)


def parts_alone(tokenizer: Tokenizer, form: Form, structure: Structure | None) -> Iterator[tuple[str, str]]:
    """The name and grammar of each part that the caller wrote, to say which is at fault."""
    if structure:
        lark = Lark(tokenizer.controls)
        yield f"The {structure.name}", lark.grammar(structure.within(lark))
    for name in form.toolbox.required or form.toolbox.tools:
        lark = Lark(tokenizer.controls)
        yield f"The schema of the tool {name}", lark.grammar(call_of(lark, form.dialect, form.toolbox.tools[name]))


def _from_regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # which the library would drop
        raise Error("The regex ends in a lone backslash.")
    return f"start: /{regex_to_lark(pattern, 'dw') or '()'}/"
