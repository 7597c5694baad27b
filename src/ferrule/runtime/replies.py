"""What a request gives back: pieces as they are made, and the reply that they join to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ferrule.text.messages import parsed_object
from ferrule.text.tools import ToolCallDelta

# "stop": the model ended its turn, or a stop string came. "tool_calls": it ended with calls, all of them whole.
# "length": `max_tokens`, the context or memory ran out.
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt, which did not have to be computed
    prompt_seconds: float  # from the request to its first token
    completion_seconds: float  # from there to its last
    truncated_tokens: int = 0  # left out of the prompt, as `truncate` allowed
    reasoning_tokens: int = 0  # of the completion

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Logprob:
    """The model's own log-probability of a token, before any bias, penalty, temperature or grammar."""

    token: int
    bytes: bytes  # which may be part of a character
    logprob: float | None  # None for a prompt's first token, which follows nothing
    alternatives: tuple["Logprob", ...] = ()  # the likeliest tokens in its place, likeliest first

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, as far as the model got

    @property
    def parsed(self) -> dict[str, Any] | None:
        """The arguments, or None if the call was cut off or is malformed."""
        return parsed_object(self.arguments)


@dataclass(frozen=True)
class Piece:
    """Part of a streamed reply, of which any field may be empty. Only the last has a finish reason and usage."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    reasoning: str = ""  # within a piece, it comes before the text, and the text before the calls
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # one for each of `tokens`, if they were asked for
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # all in the first piece
    stop_string: str | None = None  # the one that ended the reply


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]  # without the token that ended the turn
    finish_reason: FinishReason
    usage: Usage
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    stop_string: str | None = None

    @staticmethod
    def of(pieces: Iterable[Piece]) -> "Reply":
        """Join all the pieces of a request that ran to its end."""
        whole = joined(list(pieces))
        assert whole.finish_reason and whole.usage
        calls = [ToolCall(delta.id or "", delta.name or "", delta.arguments) for delta in whole.tool_calls]
        fields: dict[str, Any] = vars(whole) | {"tool_calls": calls}
        return Reply(**fields)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to be appended to the messages."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


def joined(pieces: Sequence[Piece]) -> Piece:
    """One piece for several in a row, with at most one delta for each call."""
    if len(pieces) == 1:
        return pieces[0]
    return replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        tokens=[token for piece in pieces for token in piece.tokens],
        tool_calls=ToolCallDelta.joined(delta for piece in pieces for delta in piece.tool_calls),
        logprobs=[each for piece in pieces for each in piece.logprobs],
        prompt_logprobs=pieces[0].prompt_logprobs,
    )
