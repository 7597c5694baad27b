"""How each family of models writes reasoning and tool calls. The reader and the grammar both follow from these rows."""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any


@dataclass(frozen=True)
class Reasoning:
    """A reply is `opening`, the reasoning, `closing`, `gap`, `answer` and then the answer."""

    opening: str
    closing: str
    gap: str = ""
    answer: str = ""


THINK = Reasoning("<think>", "</think>", gap="\n\n")
CHANNELS = Reasoning(
    "<|channel|>analysis<|message|>", "<|end|>", gap="<|start|>assistant", answer="<|channel|>final<|message|>"
)
_REASONINGS = {  # by a marker that only this kind has
    "<|channel|>": CHANNELS,
    "<channel|>": Reasoning("<|channel>thought\n", "<channel|>"),
    "[/THINK]": Reasoning("[THINK]", "[/THINK]"),
    "</think>": THINK,
    "<think>": THINK,
}


def reasoning_in(place: Container[str]) -> Reasoning | None:
    """`place` is a template's source, or the texts of a vocabulary's markers."""
    return next((reasoning for marker, reasoning in _REASONINGS.items() if marker in place), None)


class Notation(Enum):
    """How a call's arguments are written."""

    JSON = auto()  # {"city": "Rome"}
    PYTHON = auto()  # (city="Rome")
    GEMMA = auto()  # {city:<|"|>Rome<|"|>}
    TAGS = auto()  # <parameter=city>\nRome\n</parameter>\n</function>


GEMMA_QUOTE = '<|"|>'
PARAMETER, END_PARAMETER, END_FUNCTION = "<parameter=", "</parameter>", "</function>"


@dataclass(frozen=True)
class Dialect:
    """A call is `before`, the tool's name, `between`, its arguments and `after`. It stands inside `opening` and
    `closing`: alone, or if `listed` with the reply's other calls, in square brackets."""

    signs: tuple[str, ...]  # a template that has them all speaks this dialect
    opening: str
    closing: str = ""
    before: str = '{"name": "'
    between: str = '", "arguments": '
    after: str = "}"
    notation: Notation = Notation.JSON
    listed: bool = False
    separator: str | None = ""  # between calls that are not listed; None where a reply has only one
    bare: bool = False  # a reply that begins with the JSON of a call needs no `opening`
    usually_bare: bool = False
    own_id: str = ""  # after the name, this may bring an id of the model's making
    short_ids: bool = False  # the template takes only ids of nine letters and digits
    tools_in_system: bool = False  # the template wants the tools as JSON, in a field of the system message

    @property
    def wrapped(self) -> bool:
        """Whether the name and the arguments are members of one JSON object."""
        return self.before.lstrip().startswith("{")

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """For the templates that cannot write the calls of earlier turns. Theirs are all in JSON or Python."""
        texts = [self.before + call["name"] + self.between + self._arguments(call) + self.after for call in calls]
        groups = [f"[{', '.join(texts)}]"] if self.listed else texts
        return (self.separator or "").join(self.opening + group + self.closing for group in groups)

    def _arguments(self, call: Mapping[str, Any]) -> str:
        if self.notation is Notation.PYTHON:
            pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call["arguments"].items())
            return f"({', '.join(pairs)})"
        return json.dumps(call["arguments"], ensure_ascii=False)


def _named(
    signs: tuple[str, ...], opening: str, closing: str, before: str, between: str, after: str = "", **others: Any
) -> Dialect:
    return Dialect(signs, opening, closing, before, between, after, **others)


_LIQUID = _named((), "<|tool_call_start|>", "<|tool_call_end|>", "", "", notation=Notation.PYTHON, listed=True)
DIALECTS = {  # the first that fits is taken
    "harmony": _named(
        ("<|channel|>",), "<|channel|>", "", "commentary to=functions.", " <|constrain|>json<|message|>", separator=None
    ),
    "gemma": _named(("<|tool_call>",), "<|tool_call>", "<tool_call|>", "call:", "", notation=Notation.GEMMA),
    "tags": _named(
        ("<tool_call>", "<function=", PARAMETER),
        *("<tool_call>", "</tool_call>", "\n<function=", ">\n"),
        after="\n",
        notation=Notation.TAGS,
        separator="\n",
    ),
    "hermes": Dialect(
        ("<tool_call>", '"arguments'), "<tool_call>", "</tool_call>", '\n{"name": "', after="}\n", separator="\n"
    ),
    "mistral": _named(("[TOOL_CALLS]", "[ARGS]"), "[TOOL_CALLS]", "", "", "[ARGS]", own_id="[CALL_ID]", short_ids=True),
    "early mistral": Dialect(("[TOOL_CALLS]",), "[TOOL_CALLS]", listed=True, bare=True, short_ids=True),
    "llama": Dialect(
        ("<|start_header_id|>", "ipython"),
        "<|python_tag|>",
        between='", "parameters": ',
        separator=None,
        bare=True,
        usually_bare=True,
    ),
    "liquid": replace(_LIQUID, signs=("<|tool_call_start|>",)),
    "early liquid": replace(_LIQUID, signs=("List of tools: ",)),
    "phi": Dialect(("<|/tool|>",), "<|tool_call|>", "<|/tool_call|>", listed=True, bare=True, tools_in_system=True),
}
# For every other template, the system message explains this one. SmolLM2 was trained on it.
EXPLAINED = Dialect((), "<tool_call>", "</tool_call>", listed=True, bare=True)


def dialect_of(source: str) -> Dialect:
    return next((each for each in DIALECTS.values() if all(sign in source for sign in each.signs)), EXPLAINED)
