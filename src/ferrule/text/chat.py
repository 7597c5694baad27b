"""Messages to a prompt, through the model's own template."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.base.errors import Error
from ferrule.text.harmony import without_markup
from ferrule.text.markers import Markers, Part
from ferrule.text.messages import Message, checked_messages, map_strings
from ferrule.text.tokenizer import Tokenizer

TEMPLATE_KEY = "tokenizer.chat_template"

# Most templates take 20 µs a message, but some look back over the whole conversation for each one.
BASE_SECONDS = 2.0
SECONDS_A_MESSAGE = 0.01
MAX_SECONDS = 30.0

# Rare ideographs: printable, caseless and not white space, so a template's string operations leave them alone.
_STAND_INS = range(0x20000, 0x2A6D7)
_MARK = "qzxmessage"
_ESCAPED_PAIR = re.compile(r"\\(ud8\w\w)\\{1,2}(ud\w\w\w)")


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
        from ferrule.text.sandbox import Template

        self._source: str = metadata[TEMPLATE_KEY]
        self._template = Template(self._source)
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        named = {"bos": vocabulary.bos, "eos": vocabulary.eos, "unk": vocabulary.unknown, "pad": vocabulary.padding}
        self._variables = {"add_generation_prompt": True, "tools": None, "documents": None} | {
            f"{name}_token": tokenizer.decode([token]) for name, token in named.items() if token is not None
        }

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The prompt for the assistant's next turn."""
        plain = checked_messages(messages)
        if "<|channel|>" in self._tokenizer.controls.ids:
            plain = [without_markup(message) for message in plain]
        for message in plain:
            # Templates that predate the role would drop the message, or write a role that the model never saw.
            if message["role"] == "developer" and "developer" not in self._source:
                message["role"] = "system"
        disguise = _Disguise(self._tokenizer.controls, self._source, plain)
        shown = [map_strings(message, disguise.apply) for message in plain]
        parts = self._render(shown)
        self._check_none_dropped(shown)

        # A template may look for a control token in a message, say to cut out old reasoning. It gets to see the
        # true text of a role's messages if it then writes the same control tokens, so that none came from a quote.
        for role in sorted({true["role"] for true, hidden in zip(plain, shown, strict=True) if true != hidden}):
            bared = [true if true["role"] == role else hidden for true, hidden in zip(plain, shown, strict=True)]
            with contextlib.suppress(Error):
                if _control_tokens(bared_parts := self._render(bared)) == _control_tokens(parts):
                    shown, parts = bared, bared_parts

        ids = self._tokenizer.encode_parts([disguise.remove(part) if isinstance(part, str) else part for part in parts])
        if not ids:
            raise Error("The model's chat template made an empty prompt of these messages.")
        return ids

    def _check_none_dropped(self, messages: list[dict[str, Any]]) -> None:
        """Many templates pass silently over a role that they do not know."""
        marks = {
            i: f"{_MARK}{i}{_MARK}" for i, each in enumerate(messages) if each["role"] not in ("user", "assistant")
        }
        if not marks:
            return
        marked = [each | {"content": each["content"] + marks.get(i, "")} for i, each in enumerate(messages)]
        text = "".join(part for part in self._render(marked) if isinstance(part, str))
        shown = set(map(int, re.findall(rf"{_MARK}(\d+){_MARK}", text)))
        index = min(marks.keys() - shown, default=None)
        if index is not None and self._makes_no_difference(messages, index):  # a template may also shorten a message
            raise Error(
                f"The model's chat template would leave out messages[{index}], a {messages[index]['role']} message. "
                "Put its text in a user message."
            )

    def _makes_no_difference(self, messages: list[dict[str, Any]], index: int) -> bool:
        with contextlib.suppress(Error):
            return self._render(messages[:index] + messages[index + 1 :]) == self._render(messages)
        return False

    def _render(self, messages: list[dict[str, Any]]) -> list[Part]:
        seconds = min(BASE_SECONDS + SECONDS_A_MESSAGE * len(messages), MAX_SECONDS)
        text = self._template.render({**self._variables, "messages": messages}, seconds)
        return self._tokenizer.controls.split(text)


def _control_tokens(parts: list[Part]) -> list[int]:
    return [part for part in parts if isinstance(part, int)]


class _Disguise:
    """Swaps the first character of each quoted control token for one that occurs nowhere else, and back.

    Lengths do not change, so a template trims, slices and splits the text as it would the original.
    """

    def __init__(self, controls: Markers, source: str, messages: list[dict[str, Any]]) -> None:
        self._controls = controls
        self._stand_ins: dict[str, str] = {}
        self._source, self._messages = source, messages

    def apply(self, text: str) -> str:
        pieces: list[str] = []
        end = 0
        for start, _ in self._controls.find(text, overlapping=True):
            pieces += (text[end:start], self._stand_in(text[start]))
            end = start + 1
        return "".join(pieces) + text[end:]

    def remove(self, text: str) -> str:
        for original, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, original).replace(_json_escaped(stand_in), _json_escaped(original))
        return text

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            # In JSON a character and its escape read alike, so one search rules out both.
            taken = set(_ESCAPED_PAIR.findall(json.dumps([self._source, self._messages, self._stand_ins])))
            for candidate in map(chr, _STAND_INS):
                if tuple(_json_escaped(candidate).split("\\")[1:]) not in taken:
                    self._stand_ins[character] = candidate
                    break
            else:
                raise Error("These messages quote a control token and hold every rare ideograph. Remove either.")
        return self._stand_ins[character]


def _json_escaped(character: str) -> str:
    return json.dumps(character)[1:-1]
