"""Fitting a conversation to a template that provides for less than it holds."""

import hashlib
import json
import re
from typing import Any

from ferrule.text.dialects import EXPLAINED, Dialect

Messages = list[dict[str, Any]]

SYSTEM_ROLES = "system", "developer"


def systems_folded(messages: Messages, *, keep_first: bool) -> Messages:
    """The system messages at the start become one. Each other joins a user's or a tool's message beside it."""
    folded: Messages = []
    waiting: list[str] = []
    for message in [*messages, None]:
        if message and message["role"] in SYSTEM_ROLES:
            waiting.append(message["content"])
            continue
        if waiting and keep_first and not folded:
            folded.append({"role": messages[0]["role"], "content": _paragraphs(*waiting)})
        elif waiting and message and message["role"] == "user":
            message = message | {"content": _paragraphs(*waiting, message["content"])}
        elif waiting and folded and folded[-1]["role"] in ("user", "tool"):
            folded[-1] = folded[-1] | {"content": _paragraphs(folded[-1]["content"], *waiting)}
        elif waiting:
            folded.append({"role": "user", "content": _paragraphs(*waiting)})
        folded += [message] if message else []
        waiting = []
    return folded


def tools_explained(messages: Messages, tools: list[dict[str, Any]]) -> Messages:
    """For a template that has no place for tools."""
    example = EXPLAINED.write([{"name": "function_name", "arguments": {"parameter_name": "value"}}])
    explanation = (
        f"You can call these functions:\n<tools>{json.dumps(tools, ensure_ascii=False)}</tools>\n\n"
        f"To call one or more, reply in exactly this format, with no other text:\n{example}\n"
        "Each result comes back in a <tool_response>. If no function is needed, answer in plain words."
    )
    first, rest = _opening(messages)
    return [first | {"content": _paragraphs(first["content"], explanation)}, *rest]


def tools_in_system(messages: Messages, tools: list[dict[str, Any]]) -> Messages:
    first, rest = _opening(messages)
    listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return [{"role": "system", "content": first["content"] or "You can call tools.", "tools": listed}, *rest]


def calls_written_out(messages: Messages, dialect: Dialect) -> Messages:
    """For a template that passes over an assistant's calls."""
    written: Messages = []
    for message in messages:
        if calls := message.get("tool_calls"):
            text = "\n".join(filter(None, (message["content"], dialect.write([call["function"] for call in calls]))))
            written.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": text})
        elif message["role"] == "tool" and dialect is EXPLAINED and "tool_call_id" in message:
            text = f"<tool_response>{message['content']}</tool_response>"
            if written and written[-1]["role"] == "user":
                text = written.pop()["content"] + "\n" + text
            written.append({"role": "user", "content": text})
        else:
            written.append(message)
    return written


def one_call_each(messages: Messages) -> Messages:
    """For a template that takes one call a message: each further call gets a message of its own, before its result."""
    split: Messages = []
    unsent: dict[str, dict[str, Any]] = {}  # a call's id -> its message
    for message in messages:
        if message["role"] == "tool":
            split += [unsent.pop(call)] if (call := message.get("tool_call_id")) in unsent else []
            split.append(message)
            continue
        split += unsent.values()
        calls, silent = message.get("tool_calls", []), {"role": "assistant", "content": ""}
        unsent = {call["id"]: (silent if i else message) | {"tool_calls": [call]} for i, call in enumerate(calls)}
        split += [] if calls else [message]
    return [*split, *unsent.values()]


def with_short_ids(messages: Messages) -> Messages:
    def short(given: str) -> str:
        fits = re.fullmatch("[a-zA-Z0-9]{9}", given)
        return given if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    return [
        message
        | {key: [call | {"id": short(call["id"])} for call in message[key]] for key in {"tool_calls"} & message.keys()}
        | {key: short(message[key]) for key in {"tool_call_id"} & message.keys()}
        for message in messages
    ]


def _opening(messages: Messages) -> tuple[dict[str, Any], Messages]:
    if messages[0]["role"] in SYSTEM_ROLES:
        return messages[0], messages[1:]
    return {"role": "system", "content": ""}, messages


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
