"""Tools as a caller describes them, and calls as a model writes them."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ferrule.base.errors import Error, unknown_name
from ferrule.text.schemas import Schema, checked_schema

MAX_TOOLS = 1024
NAME = re.compile(r"[A-Za-z0-9_./:-]*")
_LONGEST_NAME = 128


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool

    @property
    def definition(self) -> dict[str, Any]:
        """As templates expect it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCallDelta:
    """Part of a streamed call. A call's first delta has its id and whole name, and calls do not interleave."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""  # the next fragment of their JSON

    @staticmethod
    def joined(deltas: Iterable["ToolCallDelta"]) -> list["ToolCallDelta"]:
        """One for each call."""
        calls = (list(own) for _, own in itertools.groupby(deltas, lambda delta: delta.index))
        return [replace(own[0], arguments="".join(delta.arguments for delta in own)) for own in calls]


@dataclass(frozen=True)
class Toolbox:
    """The tools of one request, and what the reply must do with them."""

    tools: dict[str, Tool] = field(default_factory=dict)  # those that the model is told of
    required: tuple[str, ...] = ()  # it must call one of these
    parallel: bool = True

    @staticmethod
    def of(given: object, choice: object, parallel: bool) -> "Toolbox":
        if not isinstance(given, list | tuple | None):
            raise Error(f"tools must be a list, not {type(given).__name__}.")
        if len(given := given or ()) > MAX_TOOLS:
            raise Error(f"There are {len(given):,} tools, and the limit is {MAX_TOOLS:,}.")
        tools: dict[str, Tool] = {}
        for index, each in enumerate(given):
            tool = _checked_tool(each, f"tools[{index}]")
            if tools.setdefault(tool.name, tool) is not tool:
                raise Error(f"Two tools are named {tool.name}.")
        match choice:
            case None | "auto":
                return Toolbox(tools, (), parallel)
            case "none":
                return Toolbox()
            case str() if not tools:
                raise Error(f"tool_choice is {choice!r:.140}, but there are no tools.")
            case "required":
                return Toolbox(tools, tuple(tools), parallel)
            case str() if choice in tools:
                return Toolbox(tools, (choice,), parallel=False)
            case str():
                raise unknown_name("tool_choice", choice[:_LONGEST_NAME], ["auto", "none", "required", *tools])
        raise Error(f"""tool_choice must be "auto", "none", "required" or a tool's name, not {choice!r:.40}.""")


def _checked_tool(tool: object, where: str) -> Tool:
    if isinstance(tool, Mapping) and tool.get("type", "function") != "function":
        raise Error(f"{where} is of type {tool['type']!r:.40}, and only functions are supported.")
    match tool.get("function", tool) if isinstance(tool, Mapping) else None:
        case {"name": str(name), **function} if isinstance(description := function.get("description") or "", str):
            pass
        case _:
            raise Error(
                f"{where} must be like "
                '{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {...}}}.'
            )
    if not NAME.fullmatch(name) or not 0 < len(name) <= _LONGEST_NAME:
        raise Error(f"The name of {where} must be 1 to {_LONGEST_NAME} letters, digits or _./:-, not {name!r:.140}.")
    what = f"The schema of the tool {name}"
    schema = checked_schema({} if function.get("parameters") is None else function["parameters"], what)
    # Ollama's clients send what was not set as null, and a type as an empty text.
    schema = {key: value for key, value in schema.items() if value is not None and (key, value) != ("type", "")}
    schema = {"type": "object", **schema, "properties": schema.get("properties", {})}
    required = schema.get("required", [])
    if schema["type"] != "object" or not isinstance(schema["properties"], dict):
        raise Error(f'{what} must have the type "object", and a dict of properties.')
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise Error(f'{what} must have a list of names as "required".')
    return Tool(name, description, schema, bool(function.get("strict")))
