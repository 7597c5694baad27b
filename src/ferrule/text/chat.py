"""Messages to a prompt, through the model's own template."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ferrule.base.errors import Error
from ferrule.text.dialects import CHANNELS
from ferrule.text.disguise import Disguise
from ferrule.text.form import Form, Place
from ferrule.text.harmony import without_markup
from ferrule.text.history import SYSTEM_ROLES, Messages, systems_folded
from ferrule.text.markers import Markers, Part
from ferrule.text.messages import Message, checked_messages, map_strings
from ferrule.text.renderer import Render, Renderer, Think
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.tools import Toolbox

TEMPLATE_KEY = "tokenizer.chat_template"

_MARK = "qzxmessage"
_MARKUP = re.compile(r"<.+>|\[.+\]")


class ChatPrompt(NamedTuple):
    ids: list[int]
    form: Form


def has_chat_template(metadata: Mapping[str, Any]) -> bool:
    source = metadata.get(TEMPLATE_KEY)
    return isinstance(source, str) and bool(source.strip())


class ChatTemplate:
    """Only the template writes control tokens: one that a message quotes stays text. Threads may share an instance."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        if not has_chat_template(metadata):
            raise Error(
                "This model has no chat template, so it can only continue text. "
                "Use LLM.generate or `ferrule run --raw`, or choose its instruct version."
            )
        self._source: str = metadata[TEMPLATE_KEY]
        self._tokenizer = tokenizer
        self.renderer = Renderer(self._source, tokenizer)
        # Tokens such as `<tool_call>` are not flagged as control tokens, but a user or a tool must not write them.
        markup = {
            text: token
            for text, token in tokenizer.added.ids.items()
            if _MARKUP.fullmatch(text) and (text in self._source or text in self.renderer.markup)
        }
        self._markers = Markers(tokenizer.controls.ids | markup) if markup else tokenizer.controls

    def encode(self, messages: Sequence[Message]) -> list[int]:
        return self.prompt(messages, Toolbox()).ids

    def prompt(
        self, messages: Sequence[Message], toolbox: Toolbox, think: Think = None, *, continues: bool = False
    ) -> ChatPrompt:
        """For the assistant's next turn, or if `continues` for the rest of the last message."""
        plain, renderer = checked_messages(messages), self.renderer
        if renderer.reasoning is CHANNELS:
            plain = [without_markup(message) for message in plain]
        for message in plain:
            # Templates that predate the role would drop the message, or write a role that the model never saw.
            if message["role"] == "developer" and "developer" not in self._source:
                message["role"] = "system"
        definitions = [tool.definition for tool in toolbox.tools.values()]
        disguise = Disguise(self._source, plain, definitions)
        hide_all, hide_controls = (partial(disguise.apply, each) for each in (self._markers, self._tokenizer.controls))
        shown = [map_strings(each, hide_all if each["role"] in ("user", "tool") else hide_controls) for each in plain]

        thought = answer = ""
        if continues:
            if len(plain) < 2 or plain[-1]["role"] != "assistant" or "tool_calls" in plain[-1]:
                raise Error("Only an assistant's message that comes last and calls no tool can be continued.")
            last, plain = shown.pop(), plain[:-1]
            thought, answer = self._parted(last.get("reasoning", ""), last["content"])
            think = False if think is None and answer and not thought and renderer.thinks else think
        render = renderer.bound(map_strings(definitions, hide_all), think)
        text, place = self._opened(self._rendered(plain, shown, render), think, thought, answer)
        if not (ids := self._tokenizer.encode_parts(self._tokenizer.controls.split(text), disguise.remove)):
            raise Error("The model's chat template made an empty prompt of these messages.")
        thinks = renderer.thinks and think is not False
        return ChatPrompt(ids, Form(renderer.reasoning, place, thinks, renderer.dialect, toolbox))

    def _parted(self, thought: str, answer: str) -> tuple[str, str]:
        """A message to be continued may also spell its reasoning out."""
        reasoning = self.renderer.reasoning
        if thought and not reasoning:
            raise Error("The message to be continued has reasoning, and this model does not think.")
        if reasoning and not thought and answer.lstrip().startswith(reasoning.opening):
            thought, _, answer = answer.lstrip().removeprefix(reasoning.opening).partition(reasoning.closing)
            return thought or "\n", answer.removeprefix(reasoning.gap)
        return thought, answer

    def _opened(self, text: str, think: Think, thought: str, answer: str) -> tuple[str, Place]:
        """With the start of the reply that was given, and with its reasoning closed if none is wanted."""
        if not (reasoning := self.renderer.reasoning):
            return text + answer, "answer" if answer else "start"
        place: Place = "start"
        if text.rstrip().endswith(reasoning.opening.rstrip()):
            place = "reasoning"
        elif text.rstrip().endswith(reasoning.closing):
            place = "reasoned"
        if thought and place == "reasoned":
            raise Error("The message to be continued has reasoning, and thinking is off. Pass think=True.")
        if place == "start" and (thought or (think is False and reasoning is CHANNELS)):
            text, place = text + reasoning.opening, "reasoning"
        text += thought.lstrip() if text[-1:].isspace() else thought
        if place == "reasoning" and (answer or think is False):
            text, place = text + reasoning.closing + reasoning.gap, "reasoned"
        if answer:
            return text + reasoning.answer + answer, "answer"
        return text, "within reasoning" if place == "reasoning" and thought.strip() else place

    def _rendered(self, plain: Messages, shown: Messages, render: Render) -> str:
        """System messages move only if the template would refuse or lose them where they are."""
        failures: list[Error] = []
        tried: list[Messages] = []
        for fold in (list, partial(systems_folded, keep_first=True), partial(systems_folded, keep_first=False)):
            if (folded := fold(shown)) not in tried:
                tried.append(folded)
                try:
                    return self._bared(fold(plain), folded, render)
                except Error as error:
                    failures.append(error)
        raise failures[-1]

    def _bared(self, plain: Messages, shown: Messages, render: Render) -> str:
        text = render(shown)
        _check_none_dropped(shown, render)
        # A template may look for a marker in a message, say to cut out old reasoning. It gets to see the true text
        # of a role's messages if it then writes the same markers, so that none came from a quote.
        for role in sorted({true["role"] for true, hidden in zip(plain, shown, strict=True) if true != hidden}):
            bared = [true if true["role"] == role else hidden for true, hidden in zip(plain, shown, strict=True)]
            with contextlib.suppress(Error):
                if _tokens(self._markers.split(bared_text := render(bared))) == _tokens(self._markers.split(text)):
                    shown, text = bared, bared_text
        return text


def _check_none_dropped(messages: Messages, render: Render) -> None:
    """Many templates pass silently over a role that they do not know."""
    marks = {i: f"{_MARK}{i}{_MARK}" for i, each in enumerate(messages) if each["role"] in (*SYSTEM_ROLES, "tool")}
    if not marks:
        return
    text = render([each | {"content": each["content"] + marks.get(i, "")} for i, each in enumerate(messages)])
    index = min(marks.keys() - set(map(int, re.findall(rf"{_MARK}(\d+){_MARK}", text))), default=None)
    if index is not None and _makes_no_difference(messages, index, render):  # a template may also shorten a message
        raise Error(
            f"The model's chat template would leave out messages[{index}], a {messages[index]['role']} message. "
            "Put its text in a user message."
        )


def _makes_no_difference(messages: Messages, index: int, render: Render) -> bool:
    with contextlib.suppress(Error):
        return render(messages[:index] + messages[index + 1 :]) == render(messages)
    return False


def _tokens(parts: list[Part]) -> list[int]:
    return [part for part in parts if isinstance(part, int)]
