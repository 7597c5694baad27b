"""Tools as a caller describes them, and calls as a model writes them."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any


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


def parsed_object(text: str) -> dict[str, Any] | None:
    """None unless the text is a JSON object."""
    try:
        value = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
