"""OpenAI-style messages, checked and reduced to the plain data that a template expects."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ferrule.base.errors import Error, unknown_name
from ferrule.text.tokenizer import MAX_CHARACTERS

Message = Mapping[str, Any]

# A closed set, because some templates build a control token from the role's name.
ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 20_000
_MAX_DEPTH = 64


def checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies in which `content` is always a string and no field is None."""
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

    return [map_strings(_checked(message, f"messages[{index}]"), counted) for index, message in enumerate(messages)]


def map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """A copy of JSON-like data with every string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if value is None or isinstance(value, int | float):
        return value
    if depth > _MAX_DEPTH:
        raise Error(f"A message is nested more than {_MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return {change(str(key)): map_strings(item, change, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change, depth + 1) for item in value]
    raise Error(f"A message may hold only what JSON can, not a value of type {type(value).__name__}.")


def _checked(message: Message, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise Error(f'{where} must be a dict with a "role" and a "content".')
    if message["role"] not in ROLES:
        raise unknown_name("role", message["role"], ROLES)
    content = message.get("content")
    if content is None and message["role"] == "assistant" and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list | tuple):
        content = "".join(_text_of(part, where) for part in content)
    elif not isinstance(content, str):
        raise Error(f'{where} needs a "content" that is a string or a list of text parts.')
    return {key: value for key, value in {**message, "content": content}.items() if value is not None}


def _text_of(part: Any, where: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(kind, str) and kind != "text":
        raise Error(f"{where} has a part of type {kind!r}, and only text is supported.")
    if kind != "text" or not isinstance(part.get("text"), str):
        raise Error(f'Each part of the content of {where} must be like {{"type": "text", "text": "Hello"}}.')
    return part["text"]
