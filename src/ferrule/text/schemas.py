"""JSON Schemas: their limits, and the little that has to be known of one outside llguidance."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ferrule.base.errors import Error
from ferrule.text.messages import map_strings

Schema = dict[str, Any]

MAX_SIZE = 1 << 18  # characters as JSON
MAX_REFERENCES = 1000
MAX_PROPERTIES = 1000  # of one object that is enforced

ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$schema")
)
_NAMED_PARTS = "properties", "patternProperties", "$defs", "definitions"
_OTHER_PARTS = "items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"
_OF_OBJECTS = {"properties", "required", "minProperties"}
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def checked_schema(schema: object, what: str) -> Schema:
    """A copy, made only of what JSON has."""
    if not isinstance(schema, Mapping):
        raise Error(f"{what} must be a JSON Schema as a dict, not {type(schema).__name__}.")
    copy = map_strings(schema, str, what)
    try:
        text = json.dumps(copy, ensure_ascii=False, allow_nan=False)
        text.encode()
    except ValueError:
        raise Error(f"{what} holds what JSON cannot: a number that is not finite, or half a character.") from None
    if len(text) > MAX_SIZE:
        raise Error(f"{what} has {len(text):,} characters as JSON, and the limit is {MAX_SIZE:,}.")
    if text.count('"$ref"') > MAX_REFERENCES:
        raise Error(f"{what} uses $ref more than {MAX_REFERENCES:,} times, which is the limit.")
    return copy


def tightened(schema: Schema) -> Schema:
    """A copy whose objects have only the properties that they list, unless they say that they take others.

    Whatever fits it fits the original, and a model cannot ramble on with keys of its own.
    """
    copy = json.loads(json.dumps(schema))
    parts = list(_parts(copy))
    # Where two schemas describe one object, neither knows all its properties.
    combined = any(
        part.keys() & {"allOf", "oneOf"} or (part.keys() & {"anyOf", "$ref"} and part.keys() & _OF_OBJECTS)
        for part in parts
    )
    for part in parts:
        for keyword, idle in (("uniqueItems", False), ("propertyNames", {"type": "string"})):  # these ask nothing
            if part.get(keyword) == idle:
                del part[keyword]
        listed, required = part.get("properties"), part.get("required", [])
        if isinstance(listed, dict) and len(listed) > MAX_PROPERTIES:
            raise Error(f"A schema has an object of {len(listed):,} properties, and the limit is {MAX_PROPERTIES:,}.")
        if combined or not (listed and isinstance(listed, dict) and isinstance(required, list)):
            continue
        if "minProperties" not in part and all(isinstance(key, str) and key in listed for key in required):
            part.setdefault("additionalProperties", False)
    return copy


def detached(part: Any, root: Schema) -> Schema:
    """A part of a schema as a schema of its own, which takes the whole along if it refers to it."""
    if not any("$ref" in each for each in _parts(part)):
        return {"anyOf": [part]}
    whole = json.loads(json.dumps({"anyOf": [part], "$defs": {"root": root}}))
    for each in _parts(whole):
        if isinstance(pointer := each.get("$ref"), str):
            each["$ref"] = re.sub("^#(?=/|$)", "#/$defs/root", pointer)
    return whole


def _parts(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        yield from _parts([list(named.values()) for key in _NAMED_PARTS if isinstance(named := schema.get(key), dict)])
        yield from _parts([schema.get(key) for key in _OTHER_PARTS])


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def types_of(schema: Any, root: Schema) -> set[str]:
    """The types that a value may have. Empty where the schema does not say."""
    types: set[str] = set()
    pending, followed = [schema], set()
    while pending:
        match pending.pop():
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names))
            case {"enum": list(values)}:
                types.update(map(type_name, values))
            case {"const": value}:
                types.add(type_name(value))
            case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": list(parts)}:
                pending += parts
            case {"$ref": str(pointer)} if pointer not in followed:
                followed.add(pointer)
                target: Any = root
                for key in pointer.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                pending.append(target)
    return types


def says_only(schema: Any, *keywords: str) -> bool:
    return isinstance(schema, dict) and schema.keys() <= ANNOTATIONS.union(keywords)


def is_free_text(schema: Any) -> bool:
    """Whether it takes every string, and besides at most null."""
    if says_only(schema, "anyOf") and isinstance(parts := schema.get("anyOf"), list):
        others = [part for part in parts if part != {"type": "null"}]
        return len(others) == 1 and is_free_text(others[0])
    return says_only(schema, "type") and schema.get("type") in ("string", ["string", "null"], ["null", "string"])


def text_choices(schema: Any) -> list[str]:
    """The strings of a schema that only lists some, none of them with markup or a line break."""
    if not says_only(schema, "type", "enum") or schema.get("type", "string") != "string":
        return []
    choices = schema.get("enum")
    plain = isinstance(choices, list) and all(isinstance(each, str) and not {*each} & {*"<\n"} for each in choices)
    return choices if plain else []
