"""A request to /v1/messages, as messages and options."""

import base64
import binascii
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ferrule.base.errors import Error
from ferrule.server.answers import Ask
from ferrule.server.conversations import Effort, Function, Parts, TextPart, named_choice, text_of, tool_call
from ferrule.server.shapes import Many, Neutral, Object, Shape, text_or

SIGNATURE = "ferrule.1."  # followed by the reasoning, if the client asked not to be shown it
_BILLING = "x-anthropic-billing-header:"  # Claude Code's note to the provider, which would spoil the prefix cache


class _Block(Shape):
    HARMLESS = {"cache_control", "caller"}


class _Text(TextPart):
    type: Literal["text"]


class _Thought(_Block):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""

    @property
    def text(self) -> str:
        try:
            return self.thinking or base64.b64decode(self.signature.partition(SIGNATURE)[2]).decode()
        except (binascii.Error, ValueError):
            raise Error("The signature of a thinking block is damaged. Send it back as it came.") from None


class _Call(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class _Reference(_Block):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


def _as_block(text: str) -> Object:
    return {"type": "text", "text": text}


_Returned = Annotated[_Text | _Reference, Field(discriminator="type")]


class _Result(_Block):
    NEUTRAL = {"status": ("completed",)}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[_Returned], text_or(list[_Returned], _as_block)] = []
    is_error: bool = False


_Content = Annotated[_Text | _Thought | _Call | _Result, Field(discriminator="type")]


class _Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[_Content], text_or(list[_Content], _as_block)]

    def plain(self) -> Iterator[Object]:
        """Each result of a tool is a message of its own."""
        results = [block for block in self.content if isinstance(block, _Result)]
        for result in results:
            text = "Error: " * result.is_error + "\n".join(block.text for block in result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
        message: Object = {"role": self.role, "content": text_of([b for b in self.content if isinstance(b, _Text)])}
        if reasoning := "".join(block.text for block in self.content if isinstance(block, _Thought)):
            message["reasoning"] = reasoning
        if calls := [tool_call(b.id, b.name, b.input) for b in self.content if isinstance(b, _Call)]:
            message["tool_calls"] = calls
        if len(results) < len(self.content) or not results:
            yield message


class _Tool(Shape):
    HARMLESS = {"cache_control", "defer_loading", "eager_input_streaming"}  # every tool is shown from the start
    NEUTRAL = {"allowed_callers": (["direct"],)}

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Object
    input_examples: Many[Object] = []
    strict: bool = False

    def as_tool(self) -> Object:
        schema = self.input_schema | ({"examples": self.input_examples} if self.input_examples else {})
        return Function(name=self.name, description=self.description, parameters=schema, strict=self.strict).as_tool()


class _ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Shape):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"

    @property
    def effort(self) -> str | bool:
        """A budget is a target, as it is for Anthropic's models."""
        if self.budget_tokens is None or self.type != "enabled":
            return self.type != "disabled"
        return "low" if self.budget_tokens < 4096 else "medium" if self.budget_tokens < 16384 else "high"


class _Format(Shape):
    type: Literal["json_schema"]
    schema_: Object = Field(alias="schema")


class _Output(Shape):
    effort: Effort | None = None
    format: _Format | None = None


class Counting(Shape):
    HARMLESS = {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "betas", "diagnostics"}
    NEUTRAL: ClassVar[Neutral] = {
        "mcp_servers": ([],),
        "context_management": ({"edits": []}, {}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    }

    model: str = ""
    messages: Annotated[Many[_Message], Field(min_length=1)]
    system: Parts = []
    tools: Many[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _Output = _Output()
    output_format: _Format | None = None

    def ask(self, **options: object) -> Ask:
        system = text_of([part for part in self.system if not part.text.startswith(_BILLING)])
        messages = [{"role": "system", "content": system}] if system else []
        messages += [each for message in self.messages for each in message.plain()]
        choice, format = self.tool_choice, self.output_config.format or self.output_format
        if choice.type == "tool" and not choice.name:
            raise Error("A `tool_choice` of the type tool needs a `name`.")
        options |= {
            "tools": [tool.as_tool() for tool in self.tools] or None,
            "tool_choice": named_choice(choice.name)
            if choice.type == "tool"
            else choice.type.replace("any", "required"),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "schema": format and format.schema_,
            "continue_final_message": messages[-1]["role"] == "assistant",
        }
        effort = self.thinking.effort and (self.output_config.effort or self.thinking.effort)
        return Ask(self.model, [messages], options, {"temperature": 1}, effort)


class MessageRequest(Counting):
    max_tokens: Annotated[int, Field(ge=0)]
    stream: bool = False
    stop_sequences: Many[str] = []
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0

    def ask(self, **options: object) -> Ask:
        stop = {"stop": self.stop_sequences} if self.stop_sequences else {}
        return super().ask(**self.given("max_tokens", "temperature", "top_p", "top_k"), **stop)
