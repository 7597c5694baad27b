"""OpenAI-style messages, checked and reduced to the plain data that a template expects."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ferrule.base.errors import Error, unknown_name
from ferrule.text.tokenizer import MAX_CHARACTERS

Message = Mapping[str, Any]

# A closed set, because some templates build a control token from the role's name.
ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 20_000
MAX_DEPTH = 64
_REASONING_FIELDS = "reasoning", "reasoning_content", "thinking"  # clients and templates use all three


def checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies in which `content` is always a string and no field is None.

    Calls are in OpenAI's form, but with a dict of arguments. Each has an id, and each result its call's id and name.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise Error('Messages must be a list of one or more dicts, such as [{"role": "user", "content": "Hello"}].')
    if len(messages) > MAX_MESSAGES:
        raise Error(f"There are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}. Drop the oldest.")
    characters = 0

    def counted(text: str) -> str:
        nonlocal characters
        characters += len(text)
        if characters > MAX_CHARACTERS:
            raise Error(f"The messages hold more than {MAX_CHARACTERS:,} characters. Drop or shorten some.")
        return text

    copies = [map_strings(_checked(message, index), counted) for index, message in enumerate(messages)]
    _pair_results(copies)
    return copies


def parsed_object(text: str) -> dict[str, Any] | None:
    """None unless the text is a JSON object, of finite numbers and whole characters."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def map_strings(value: Any, change: Callable[[str], str], what: str = "A message", depth: int = 0) -> Any:
    """A copy of JSON-like data with every string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if value is None or isinstance(value, int | float):
        return value
    if depth > MAX_DEPTH:
        raise Error(f"{what} is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return {change(str(key)): map_strings(item, change, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change, what, depth + 1) for item in value]
    raise Error(f"{what} may hold only what JSON can, not a value of type {type(value).__name__}.")


def _checked(message: Message, index: int) -> dict[str, Any]:
    where = f"messages[{index}]"
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise Error(f'{where} must be a dict with a "role" and a "content".')
    if message["role"] not in ROLES:
        raise unknown_name("role", message["role"], ROLES)
    content = message.get("content")
    if content is None and message["role"] == "assistant" and any(map(message.get, ("tool_calls", *_REASONING_FIELDS))):
        content = ""
    elif isinstance(content, list | tuple):
        content = "".join(_text_of(part, where) for part in content)
    elif not isinstance(content, str):
        raise Error(f'{where} needs a "content" that is a string or a list of text parts.')
    fields = {**message, "content": content}
    if message["role"] == "assistant":
        reasoning = next(filter(None, map(message.get, _REASONING_FIELDS)), None)
        calls = message.get("tool_calls") or []
        if not isinstance(reasoning, str | None) or not isinstance(calls, list | tuple):
            raise Error(f'In {where}, "reasoning" must be a string and "tool_calls" a list.')
        fields |= dict.fromkeys(_REASONING_FIELDS, reasoning)
        fields["tool_calls"] = [_checked_call(call, index, number) for number, call in enumerate(calls)] or None
    elif message.get("tool_calls"):
        raise Error(f"{where} has tool_calls, which only an assistant's message can have.")
    elif not isinstance(message.get("tool_call_id"), str | None):
        raise Error(f'The "tool_call_id" of {where} must be a string.')
    return {key: value for key, value in fields.items() if value is not None}


def _checked_call(call: Any, index: int, number: int) -> dict[str, Any]:
    match call.get("function", call) if isinstance(call, Mapping) else None:
        case {"name": str(name), **others} if isinstance(others.get("arguments"), str | Mapping | None):
            arguments = others.get("arguments") or {}
        case _:
            raise Error(
                f"messages[{index}].tool_calls[{number}] must be like "
                '{"id": "call_1", "function": {"name": "add", "arguments": {"a": 1}}}.'
            )
    if isinstance(arguments, str):  # a call that went wrong stays in the history, where the model can learn of it
        parsed = parsed_object(arguments)
        arguments = {"malformed": arguments} if parsed is None else parsed
    function = {"name": name, "arguments": arguments}
    return {"id": str(call.get("id") or f"call_{index}_{number}"), "type": "function", "function": function}


def _pair_results(messages: list[dict[str, Any]]) -> None:
    """Some clients give a result only its call's id, some only the tool's name, and some neither."""
    unanswered: dict[str, str] = {}
    for message in messages:
        if message["role"] == "assistant":
            unanswered = {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        elif message["role"] == "tool" and unanswered:
            if (call := message.get("tool_call_id")) not in unanswered:
                named = (call for call, name in unanswered.items() if name == message.get("name"))
                call = message["tool_call_id"] = next(named, next(iter(unanswered)))
            message["name"] = unanswered.pop(call)


def _text_of(part: Any, where: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(kind, str) and kind != "text":
        raise Error(f"{where} has a part of type {kind!r}, and only text is supported.")
    if kind != "text" or not isinstance(part.get("text"), str):
        raise Error(f'Each part of the content of {where} must be like {{"type": "text", "text": "Hello"}}.')
    return part["text"]
