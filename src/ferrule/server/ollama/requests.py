"""Requests to /api/chat and /api/generate, as prompts and options."""

import json
from typing import Literal

import numpy as np

from ferrule.base.errors import Error
from ferrule.server.answers import Ask
from ferrule.server.conversations import ANY_OBJECT, Alternatives, Effort, Message, Tool
from ferrule.server.shapes import Duration, Many, Object, Shape
from ferrule.store.parameters import as_options

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_SAMPLERS_LACKED = {"mirostat": 0, "tfs_z": 1}  # a stored model may still name them, but a request means it


class Loading(Shape):
    HARMLESS = {"metadata"}

    model: str = ""
    options: Object = {}
    keep_alive: Duration | None = None
    truncate: bool = False

    def chosen(self) -> Object:
        for name, neutral in _SAMPLERS_LACKED.items():
            if self.options.get(name) not in (None, neutral):
                raise Error(f"The option {name} is not supported. Set it to {neutral}, and use min_p or top_p.")
        return as_options(self.options)


class Generating(Loading):
    NEUTRAL = {"shift": (False,), "_debug_render_only": (False,), "images": ([],)}

    stream: bool = True
    system: str = ""
    format: Literal["", "json"] | Object = ""
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def _ask(self, prompt: str | list[Object], **options: object) -> Ask:
        options |= self.chosen() | {"truncate": self.truncate}
        options["schema"] = {"": None, "json": ANY_OBJECT}[self.format] if isinstance(self.format, str) else self.format
        options["logprobs"] = self.top_logprobs if self.logprobs or self.top_logprobs else None
        if self.think and self.think != "none":  # refused by a model that cannot, as in Ollama
            options["think"] = True
        effort = None if isinstance(prompt, str) else self.think
        return Ask(self.model, [prompt], options, _DEFAULTS, effort, keep_alive=self.keep_alive)


class Chat(Generating):
    messages: Many[Message] = []
    tools: Many[Tool] = []
    tool_choice: str | None = None
    num_predict: int | None = None  # Open WebUI's place for it

    def chosen(self) -> Object:
        return as_options(self.given("num_predict")) | super().chosen()

    def ask(self) -> Ask:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for message in map(Message.plain, self.messages):
            if messages and messages[-1]["role"] == "thinking" and message["role"] == "assistant":  # from Continue
                message["reasoning"] = messages.pop()["content"]
            messages.append(message)
        tools = [each.function.as_tool() for each in self.tools]
        continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return self._ask(messages, tools=tools or None, tool_choice=self.tool_choice, continue_final_message=continues)


class Generate(Generating):
    NEUTRAL = {**Generating.NEUTRAL, "suffix": ("",), "template": ("",)}

    prompt: str = ""
    raw: bool = False
    context: Many[int] = []

    def messages(self) -> list[Object]:
        earlier = _unpacked(self.context) if self.context else []
        if self.system:
            earlier = [{"role": "system", "content": self.system}, *(m for m in earlier if m["role"] != "system")]
        return [*earlier, {"role": "user", "content": self.prompt}]

    def ask(self, has_template: bool) -> Ask:
        """A model without a template continues the prompt as it is."""
        if self.raw and (self.system or self.context):
            raise Error("`raw` leaves the template out, so it cannot go with `system` or `context`.")
        return self._ask(
            self.prompt if self.raw or not (has_template or self.system or self.context) else self.messages()
        )


def packed(messages: list[Object]) -> list[int]:
    """A `context`, which clients only send back. Tokens would not tell where turns end, so it holds the messages."""
    text = json.dumps({"version": 1, "turns": [[each["role"], each["content"]] for each in messages]})
    return np.frombuffer((text + " " * (-len(text) % 4)).encode(), "<i4").tolist()


def _unpacked(context: list[int]) -> list[Object]:
    try:
        match json.loads(np.array(context, "<i4").tobytes()):
            case {"version": 1, "turns": list(turns)}:
                return [{"role": role, "content": content} for role, content in turns]
    except (ValueError, TypeError, OverflowError, RecursionError):
        pass
    raise Error("`context` is not one that Ferrule gave. Leave it out, or use /api/chat.")
