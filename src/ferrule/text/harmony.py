"""gpt-oss's replies, which are a row of messages on named channels."""

import re
from typing import Any

_MESSAGE = re.compile(r"(?s)<\|channel\|>(\w+).*?<\|message\|>(.*)")


def without_markup(message: dict[str, Any]) -> dict[str, Any]:
    """A reply that comes back as history, with its reasoning and its answer in the fields that the template wants."""
    if message["role"] != "assistant":
        return message
    if message["content"].startswith("<|channel|>"):
        parts = [_MESSAGE.match(part[part.find("<|channel|>") :]) for part in message["content"].split("<|end|>")]
        thinking = "\n".join(part[2] for part in parts if part and part[1] == "analysis")
        content = "\n".join(part[2] for part in parts if part and part[1] != "analysis")
        message = message | {"content": content} | ({"thinking": thinking} if thinking else {})
    if message.get("tool_calls") and message["content"] and message.get("thinking"):  # the template takes only one
        message = message | {"content": "", "thinking": f"{message['thinking']}\n{message['content']}"}
    return message
