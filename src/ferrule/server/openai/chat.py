"""/v1/chat/completions."""

from typing import Annotated, Literal

from fastapi import Response
from pydantic import Field

from ferrule.base.errors import Error
from ferrule.runtime.replies import Piece, Reply, Usage
from ferrule.server.answers import Answer, Ask, answering
from ferrule.server.conversations import Alternatives, Effort, Message, Tool, logprob_entry, named_choice, tool_call
from ferrule.server.openai.common import DEFAULTS, Generating, ending, heading, whole_answer
from ferrule.server.service import Served, Service
from ferrule.server.shapes import Many, Object, Shape
from ferrule.server.transport import Chunks, Events, event, new_router
from ferrule.text.tools import ToolCallDelta

router = new_router()


class _Name(Shape):
    name: str


class _NamedTool(Shape):
    type: Literal["function"] = "function"
    function: _Name


class _Reasoning(Shape):
    effort: Effort | None = None


class _TemplateArguments(Shape):
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None


class ChatCompletion(Generating):
    HARMLESS = {*Generating.HARMLESS, "prediction"}  # a guess at the reply, for speed
    NEUTRAL = {**Generating.NEUTRAL, "modalities": (["text"],), "verbosity": ("medium",), "functions": ([],)}

    messages: Annotated[Many[Message], Field(min_length=1)]
    tools: Many[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | _NamedTool | None = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = None
    reasoning: _Reasoning = _Reasoning()
    chat_template_kwargs: _TemplateArguments = _TemplateArguments()
    continue_final_message: bool = False

    def ask(self) -> Ask:
        if self.top_logprobs and not self.logprobs:
            raise Error("`top_logprobs` needs `logprobs` to be true.")
        choice, template = self.tool_choice, self.chat_template_kwargs
        options = self.options() | self.given("parallel_tool_calls", "continue_final_message")
        options["tools"] = [tool.function.as_tool() for tool in self.tools] or None
        options["tool_choice"] = named_choice(choice.function.name) if isinstance(choice, _NamedTool) else choice
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        effort = self.reasoning_effort or self.reasoning.effort or template.reasoning_effort or template.enable_thinking
        effort = False if template.enable_thinking is False else effort  # an effort is of reasoning that is on
        messages = [message.plain() for message in self.messages]
        return Ask(self.model, [messages], options, DEFAULTS, effort, self.n, self.keep_alive)


@router.post("/chat/completions")
async def chat_completion(body: ChatCompletion, service: Served) -> Response:
    def choice(_: Answer, index: int, reply: Reply) -> Object:
        return _choice(body, index, reply, message=_message(reply))

    if body.stream:
        return Events(_chunks(service, body))
    return await whole_answer(service, body.ask(), "chatcmpl", "chat.completion", choice)


async def _chunks(service: Service, body: ChatCompletion) -> Chunks:
    async with answering(service, body.ask(), stream=True) as answer:
        head, usages = heading(answer, "chatcmpl", "chat.completion.chunk"), dict[int, Usage]()
        opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        yield b"".join(event(head | {"choices": [{"index": index} | opening]}) for index in range(body.n))
        async for index, piece in answer:
            if piece.usage:
                usages[index] = piece.usage
            if (delta := _delta(piece)) or piece.logprobs or piece.finish_reason:
                yield event(head | {"choices": [_choice(body, index, piece, delta=delta)]})
        yield ending(body, head, usages)


def _choice(body: ChatCompletion, index: int, made: Piece | Reply, **content: Object) -> Object:
    logprobs = {"content": list(map(logprob_entry, made.logprobs))} if body.logprobs else None
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": made.finish_reason}


def _reasoning(text: str) -> Object:
    """Ollama's and vLLM's clients read the first name, and llama-server's the second."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _message(reply: Reply) -> Object:
    content = None if reply.tool_calls and not reply.text else reply.text
    return reply.message | {"content": content} | _reasoning(reply.reasoning)


def _delta(piece: Piece) -> Object:
    delta = _reasoning(piece.reasoning)
    if piece.text:
        delta["content"] = piece.text
    if piece.tool_calls:
        delta["tool_calls"] = list(map(_call_delta, piece.tool_calls))
    return delta


def _call_delta(call: ToolCallDelta) -> Object:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    return {"index": call.index} | tool_call(call.id or "", call.name, call.arguments)
