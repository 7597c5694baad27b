"""The grammar of tool calls, whose arguments keep to their schemas."""

from typing import Any

from ferrule.base.errors import Error
from ferrule.text.arguments import is_bare_key, quoted
from ferrule.text.dialects import END_FUNCTION, END_PARAMETER, GEMMA_QUOTE, PARAMETER, Dialect, Notation
from ferrule.text.lark import ONE_LINE, Lark, either, literal
from ferrule.text.schemas import ANNOTATIONS, Schema, detached, is_free_text, says_only, text_choices, tightened
from ferrule.text.tools import Tool

_OF_A_PLAIN_OBJECT = "type", "properties", "required", "additionalProperties", "$defs", "definitions"


def calls_after_opening(lark: Lark, dialect: Dialect, tools: list[Tool], parallel: bool) -> str:
    call = lark.rule(" | ".join(call_of(lark, dialect, tool) for tool in tools))
    closing = lark.markup(dialect.closing)
    if dialect.listed:
        return f'" "? "[" {call} {f"""(", " {call})*""" * parallel} "]" {closing}'
    if not parallel or dialect.separator is None:
        return f"{call} {closing}"
    return f"{call} {closing} ({lark.markup(dialect.separator + dialect.opening)} {call} {closing})*"


def call_of(lark: Lark, dialect: Dialect, tool: Tool) -> str:
    arguments = _Arguments(lark, dialect.notation, tool).whole()
    if dialect.own_id:
        head = (
            f"{literal(tool.name)} ({lark.markup(dialect.own_id)} /[a-zA-Z0-9]{{9}}/)? {lark.markup(dialect.between)}"
        )
    else:  # in one piece, so that no name is the start of another
        bracket = {Notation.PYTHON: "(", Notation.GEMMA: "{"}.get(dialect.notation, "")
        head = lark.markup(dialect.before + tool.name + dialect.between + bracket)
    return f"{head} {arguments} {lark.markup(dialect.after)}"


class _Arguments:
    """Values are in the dialect's own notation where their schema is simple. Every reader also takes JSON."""

    def __init__(self, lark: Lark, notation: Notation, tool: Tool) -> None:
        self._lark, self._notation, self._name = lark, notation, tool.name
        takes_nothing = says_only(tool.parameters, "type", "properties") and not tool.parameters["properties"]
        self._root: Schema = tightened(tool.parameters) | ({"additionalProperties": False} if takes_nothing else {})

    def whole(self) -> str:
        """After the opening bracket, except in JSON."""
        if self._notation is Notation.JSON:
            return self._lark.json(self._root, ONE_LINE)
        if others := self._root.keys() - ANNOTATIONS.union(_OF_A_PLAIN_OBJECT):
            raise self._refusal(f"it has {', '.join(sorted(others))} at its top")
        end = {Notation.PYTHON: ")", Notation.GEMMA: "}", Notation.TAGS: END_FUNCTION}[self._notation]
        return f"{self._members(self._root)} {literal(end)}"

    def _members(self, schema: Schema) -> str:
        """In the order of the schema, or for Gemma of the alphabet, as its template shows them."""
        required, others = schema.get("required", []), schema.get("additionalProperties", {})
        members = schema["properties"] | {key: others for key in required if key not in schema["properties"]}
        keys = sorted(members, key=str.lower) if self._notation is Notation.GEMMA else list(members)
        comma = {Notation.PYTHON: '", "', Notation.GEMMA: '","', Notation.TAGS: ""}[self._notation]
        first = later = '""'  # the members from here on: where none has been written, and where one has
        for key in reversed(keys):
            member = self._lark.rule(self._member(key, members[key]))
            first = self._lark.rule(f"{member} {later}" + f" | {first}" * (key not in required))
            later = self._lark.rule(f"({comma} {member}){'?' * (key not in required)} {later}")
        return first

    def _member(self, key: str, schema: Any) -> str:
        if self._notation is not Notation.TAGS:
            sign = "=" if self._notation is Notation.PYTHON else ":"
            return f"{literal((key if is_bare_key(key) else quoted(key)) + sign)} {self._value(schema)}"
        if ">" in key:
            raise self._refusal(f"the name {key!r:.40} holds a '>'")
        end = "\n" + END_PARAMETER
        if is_free_text(schema):
            value = self._lark.text_until(end)
        elif choices := text_choices(schema):
            value = either(*(literal(choice + end) for choice in choices))
        else:
            value = f"{self._json(schema)} {literal(end)}"
        return f'{literal(f"{PARAMETER}{key}>" + chr(10))} {value} "\\n"'

    def _value(self, schema: Any) -> str:
        lark = self._lark
        if self._notation is Notation.PYTHON:
            boolean = says_only(schema, "type") and schema.get("type") == "boolean"
            return either('"True"', '"False"', '"true"', '"false"') if boolean else self._json(schema)
        if is_free_text(schema):
            text = f"{lark.markup(GEMMA_QUOTE)} {lark.text_until(GEMMA_QUOTE)}"
            return text if schema.get("type") == "string" else either(text, '"null"')
        if choices := text_choices(schema):
            return either(*(lark.markup(GEMMA_QUOTE + choice + GEMMA_QUOTE) for choice in choices))
        match schema:
            case {"type": "array", "items": dict(items)} if says_only(schema, "type", "items"):
                item = lark.rule(self._value(items))
                return f'"[" ({item} ("," {item})*)? "]"'
            case {"type": "object", "properties": dict(properties), "additionalProperties": False} if (
                says_only(schema, *_OF_A_PLAIN_OBJECT)
                and isinstance(required := schema.get("required", []), list)
                and all(isinstance(key, str) and key in properties for key in required)
            ):
                return f'"{{" {self._members(schema)} "}}"'
        return self._json(schema)

    def _json(self, schema: Any) -> str:
        return self._lark.json(detached(schema, self._root), ONE_LINE)

    def _refusal(self, reason: str) -> Error:
        return Error(f"The schema of the tool {self._name} cannot be enforced in this model's form of call: {reason}.")
