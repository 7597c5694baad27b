"""Messages, tools and sampling as several of the APIs write them, in the form that `LLM` takes."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from ferrule.base.errors import Error
from ferrule.runtime.replies import Logprob
from ferrule.server.settings import MOST_ALTERNATIVES
from ferrule.server.shapes import Many, Object, Shape, text_or
from ferrule.text.messages import parsed_object

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
ANY_OBJECT = {"type": "object"}
CACHING = {"cache_control", "copilot_cache_control", "prompt_cache_breakpoint"}  # every prefix is cached anyway


class TextPart(Shape):
    HARMLESS = {*CACHING, "annotations", "citations", "logprobs", "parsed", "id"}
    HARMLESS |= {"index", "parsed_output"}

    type: Literal["text", "input_text", "output_text", "summary_text", "reasoning_text"] = "text"
    text: str


Parts = Annotated[Many[TextPart], text_or(list[TextPart], lambda text: {"text": text})]


def text_of(parts: list[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


class Function(Shape):
    name: str
    description: str = ""
    parameters: Object = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    def as_tool(self) -> Object:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function | ({"strict": True} if self.strict else {})}


class Tool(Shape):
    HARMLESS = CACHING

    type: Literal["function"] = "function"
    function: Function


def named_choice(name: str) -> str:
    """The `tool_choice` that requires this tool."""
    if name in ("auto", "none", "required"):
        raise Error(f"`tool_choice` cannot name a tool that is called {name}. Rename the tool.")
    return name


def tool_call(call_id: str, name: str, arguments: str | Object) -> Object:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"type": "function", "function": {"name": name, "arguments": text}} | ({"id": call_id} if call_id else {})


def arguments_of(name: str, text: str, finish_reason: str | None) -> Object | None:
    """For the APIs that give a call's arguments as an object. None if the token limit cut them off."""
    if (arguments := parsed_object(text)) is None and finish_reason != "length":
        raise Error(f"The model called {name} with arguments that are not a JSON object: {text:.200}")
    return arguments


class _Called(Shape):
    HARMLESS = {"index", "parsed_arguments"}

    name: str
    arguments: str | Object = "{}"


class _Call(Shape):
    HARMLESS = {"index"}

    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class Message(Shape):
    """OpenAI's and Ollama's. Clients send replies back as they got them, and have four names for the reasoning."""

    HARMLESS = {*CACHING, "id", "annotations", "parsed", "provider_specific_fields", "timestamp", "cot_id"}
    NEUTRAL = {"images": ([],), "refusal": ("",), "thinking_blocks": ([],)}

    role: str
    content: Parts = []
    name: str = ""
    tool_name: str = ""
    tool_call_id: str = ""
    tool_calls: Many[_Call] = []
    reasoning: str = ""
    reasoning_content: str = ""
    thinking: str = ""
    cot_summary: str = ""

    def plain(self) -> Object:
        others: dict[str, Any] = {
            "name": self.name or self.tool_name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls],
            "reasoning": self.reasoning or self.reasoning_content or self.thinking or self.cot_summary,
        }
        content = "".join(part.text for part in self.content)
        return {"role": self.role.lower(), "content": content} | {key: value for key, value in others.items() if value}


def logprob_entry(each: Logprob) -> Object:
    """The same in OpenAI's chats and responses, and in Ollama."""

    def entry(one: Logprob) -> Object:
        return {"token": one.text, "logprob": one.logprob, "bytes": list(one.bytes)}

    return entry(each) | {"top_logprobs": list(map(entry, each.alternatives))}
