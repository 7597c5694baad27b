"""A request to /v1/responses, as messages and options."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, TypeAdapter

from ferrule.base.errors import Error
from ferrule.server.answers import Ask
from ferrule.server.conversations import Alternatives, Effort, Function, Parts, named_choice, text_of, tool_call
from ferrule.server.openai.common import BOOKKEEPING, DEFAULTS, Format
from ferrule.server.response_store import ResponseStore
from ferrule.server.shapes import Many, Object, Shape, text_or


class _Item(Shape):
    HARMLESS = {"id", "status", "phase", "parsed_arguments", "encrypted_content"}
    NEUTRAL = {"caller": ({"type": "direct"},), "async": (False,)}


class _Message(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class _Thought(_Item):
    type: Literal["reasoning"]
    summary: Parts = []
    content: Parts = []


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str


class _Result(_Item):
    HARMLESS = {*_Item.HARMLESS, "name", "namespace"}

    type: Literal["function_call_output"]
    call_id: str
    output: Parts


class _Reference(Shape):
    """To an item of a stored response's output. Vercel's AI SDK sends earlier replies so."""

    type: Literal["item_reference"]
    id: str


def _type(item: Any) -> object:
    return item.get("type") or "message" if isinstance(item, dict) else "message"


Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Thought, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_Result, Tag("function_call_output")]
    | Annotated[_Reference, Tag("item_reference")],
    Discriminator(_type),
]


_OUTPUT = TypeAdapter[Any](Item)


class _Function(Function):
    HARMLESS = {"defer_loading", "output_schema"}  # every tool is shown from the start

    type: Literal["function"]


class _Namespace(Shape):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Many[_Function]


class _OfflineSearch(Shape):
    """Codex always offers a search of the provider's cache, and Ferrule has no pages to find."""

    type: Literal["web_search"]
    external_web_access: Literal[False]


class _NamedTool(Shape):
    type: Literal["function"]
    name: str


class _Reasoning(Shape):
    HARMLESS = {"summary", "generate_summary"}  # the reasoning is given whole
    NEUTRAL = {"context": ("auto",), "mode": ("standard",)}

    effort: Effort | None = None


class _Text(Shape):
    NEUTRAL = {"verbosity": ("medium",)}

    format: Format | None = None


class ResponseRequest(Shape):
    HARMLESS = {*BOOKKEEPING, "stream_options", "max_tool_calls"}  # which counts only the provider's own tools
    NEUTRAL = {"background": (False,), "context_management": ([],)}

    model: str = ""
    input: Annotated[Many[Item], text_or(list[Item], lambda text: {"role": "user", "content": text})] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Object = {}
    stream: bool = False
    tools: Many[Annotated[_Function | _Namespace | _OfflineSearch, Field(discriminator="type")]] = []
    tool_choice: Literal["none", "auto", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: int | None = None
    temperature: float = 1
    top_p: float = 1
    seed: int | None = None
    include: Many[str] = []
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"

    @cached_property
    def functions(self) -> dict[str, tuple[str, _Function]]:
        """Each with its namespace, by the name that the model sees."""
        return {_flat(space, function.name): (space, function) for space, function in self._functions()}

    def _functions(self) -> Iterator[tuple[str, _Function]]:
        for tool in self.tools:
            if isinstance(tool, _Namespace):
                yield from ((tool.name, function) for function in tool.tools)
            elif isinstance(tool, _Function):
                yield "", tool

    def ask(self, messages: list[Object]) -> Ask:
        if not messages:
            raise Error("`input` is empty.")
        options = self.given("temperature", "top_p", "seed", "parallel_tool_calls")
        options |= self.text.format.options() if self.text.format else {}
        if self.max_output_tokens is not None:
            options["max_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = self.top_logprobs
        tools = [each.model_copy(update={"name": name}).as_tool() for name, (_, each) in self.functions.items()]
        choice = named_choice(self.tool_choice.name) if isinstance(self.tool_choice, _NamedTool) else self.tool_choice
        options |= {"tools": tools or None, "tool_choice": choice, "truncate": self.truncation == "auto"}
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Ask(self.model, [system + messages], options, DEFAULTS, self.reasoning.effort)

    async def messages(self, stored: ResponseStore) -> list[Object]:
        """An assistant's reasoning, text and calls are separate items, and one message."""
        messages: list[Object] = []

        def turn(*closed_by: str) -> Object:
            if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, closed_by)):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in await self._items(stored):
            if isinstance(item, _Thought):
                if text := text_of(item.content or item.summary):
                    turn("reasoning", "content", "tool_calls")["reasoning"] = text
            elif isinstance(item, _Call):
                call = tool_call(item.call_id, _flat(item.namespace, item.name), item.arguments)
                turn().setdefault("tool_calls", []).append(call)
            elif isinstance(item, _Result):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
            elif item.role == "assistant":
                turn("content")["content"] = text_of(item.content)
            else:
                messages.append({"role": item.role, "content": text_of(item.content)})
        return messages

    async def _items(self, stored: ResponseStore) -> Iterator[_Message | _Thought | _Call | _Result]:
        references = [item.id for item in self.input if isinstance(item, _Reference)]
        outputs = await stored.outputs(references) if references else {}
        known = {key: _OUTPUT.validate_python(each) for key, each in outputs.items()}
        return (known[item.id] if isinstance(item, _Reference) else item for item in self.input)


def _flat(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
