"""gpt-oss's replies, which are a row of messages on named channels."""

import re
from typing import Any

_MESSAGE = re.compile(r"(?s)<\|channel\|>(\w+).*?<\|message\|>(.*)")


def without_markup(message: dict[str, Any]) -> dict[str, Any]:
    """A reply that comes back as history, with its reasoning and its answer in the fields that the template wants."""
    if message["role"] != "assistant" or not message["content"].startswith("<|channel|>"):
        return message
    parts = [_MESSAGE.match(part[part.find("<|channel|>") :]) for part in message["content"].split("<|end|>")]
    thinking = "\n".join(part[2] for part in parts if part and part[1] == "analysis")
    content = "\n".join(part[2] for part in parts if part and part[1] != "analysis")
    return message | {"content": content} | ({"thinking": thinking} if thinking else {})
