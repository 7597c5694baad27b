"""A chat template with what it can do, most of which is found by trying it."""

import contextlib
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal

from ferrule.base.errors import Error
from ferrule.text import history
from ferrule.text.dialects import EXPLAINED, Dialect, dialect_of, reasoning_in
from ferrule.text.history import Messages
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.tools import Tool

Effort = Literal["low", "medium", "high"]
Think = bool | Effort | None
Render = Callable[[Messages], str]

# Most templates take 20 µs a message, but some look back over the whole conversation for each one.
BASE_SECONDS = 2.0
SECONDS_A_MESSAGE = 0.01
MAX_SECONDS = 30.0

_QUESTION = {"role": "user", "content": "a"}
_NAMES = "qzxfirst1", "qzxsecond"  # of nine letters and digits, so that they also serve as ids
_TOOLS = [Tool("qzxtool", "a", {"type": "object", "properties": {}}, strict=False).definition]


class Renderer:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        from ferrule.text.sandbox import Template

        self._source, self._template = source, Template(source)
        vocabulary = tokenizer.vocabulary
        named = {"bos": vocabulary.bos, "eos": vocabulary.eos, "unk": vocabulary.unknown, "pad": vocabulary.padding}
        self._variables = {"add_generation_prompt": True, "tools": None, "documents": None} | {
            f"{name}_token": tokenizer.decode([token]) for name, token in named.items() if token is not None
        }
        self.thinks = reasoning_in(source) is not None
        self.reasoning = reasoning_in(source) or reasoning_in(tokenizer.controls.ids | tokenizer.added.ids)
        self._spoken = dialect_of(source)
        self.markup = {self._spoken.opening, self._spoken.closing}  # which the template itself may never write
        self.markup |= {self.reasoning.opening, self.reasoning.closing} if self.reasoning else set()

    @cached_property
    def dialect(self) -> Dialect:
        """The template's own, if it really tells the model of tools."""
        spoken = self._spoken
        if spoken is EXPLAINED or spoken.tools_in_system or "qzxtool" in self._tried([_QUESTION], tools=_TOOLS):
            return spoken
        return EXPLAINED

    def bound(self, tools: list[dict[str, Any]], think: Think) -> Render:
        return partial(self._render, tools=tools, variables=self._thinking(think))

    def _render(self, messages: Messages, tools: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        if any("tool_calls" in message for message in messages):
            messages = history.with_short_ids(messages) if self.dialect.short_ids else messages
            if self._calls_a_message == 0:
                messages = history.calls_written_out(messages, self.dialect)
            elif self._calls_a_message == 1:
                messages = history.one_call_each(messages)
        if tools and self.dialect is EXPLAINED:
            messages = history.tools_explained(messages, tools)
            if not self._shows_system:
                messages = history.systems_folded(messages, keep_first=False)
        elif tools and self.dialect.tools_in_system:
            messages = history.tools_in_system(messages, tools)
        elif tools:
            variables = variables | {"tools": tools}
        return self._run(messages, **variables)

    def _thinking(self, think: Think) -> dict[str, Any]:
        if think and not self.reasoning:
            raise Error(f"think={think!r} needs a model that thinks, and this one has no markers for reasoning.")
        if think is None:
            return {}
        variables: dict[str, Any] = {"enable_thinking": bool(think)}
        if "reasoning_effort" not in self._source:
            return variables
        if re.search("""["']none["']""", self._source):  # in these templates, the effort is the switch
            efforts = ["none"] if not think else ["high"] if think is True else [think, "high"]
        else:
            efforts = ["low"] if not think else [] if think is True else [think, "xhigh"]
        for effort in efforts:  # some templates know only a few
            if self._tried([_QUESTION], **variables, reasoning_effort=effort):
                return variables | {"reasoning_effort": effort}
        return variables

    @cached_property
    def _calls_a_message(self) -> int:
        """How many the template writes out: none, one, or two and so any number."""
        for count in (2, 1) if self.dialect is not EXPLAINED else ():
            names = _NAMES[:count]
            calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": {}}} for name in names]
            results = [{"role": "tool", "content": "a", "tool_call_id": name} for name in names]
            if names[-1] in self._tried(
                [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results], tools=_TOOLS
            ):
                return count
        return 0

    @cached_property
    def _shows_system(self) -> bool:
        return _NAMES[0] in self._tried([{"role": "system", "content": _NAMES[0]}, _QUESTION])

    def _tried(self, messages: Messages, **variables: Any) -> str:
        with contextlib.suppress(Error):
            return self._run(messages, **variables)
        return ""

    def _run(self, messages: Messages, **variables: Any) -> str:
        seconds = min(BASE_SECONDS + SECONDS_A_MESSAGE * len(messages), MAX_SECONDS)
        return self._template.render({**self._variables, **variables, "messages": messages}, seconds)
