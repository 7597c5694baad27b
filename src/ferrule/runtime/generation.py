"""One reply, token by token."""

from __future__ import annotations

import logging
import queue
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ferrule.base.errors import Error
from ferrule.runtime.options import Options
from ferrule.runtime.sampling import Sampler
from ferrule.runtime.speculation import Lookup
from ferrule.runtime.task import Logits, Task
from ferrule.text.stream import TextStream
from ferrule.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

# "stop": the model ended its turn, or a stop string came. "length": `max_tokens`, the context or memory ran out.
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt, which did not have to be computed
    prompt_seconds: float  # from the request to its first token
    completion_seconds: float  # from there to its last

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]  # without the token that ended the turn
    finish_reason: FinishReason
    usage: Usage


@dataclass(frozen=True)
class Piece:
    """Part of a streamed reply. Its text may be empty. Only the last has a finish reason and usage."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


class Generation(Task):
    def __init__(self, prompt: list[int], options: Options, tokenizer: Tokenizer, context: int, *, chat: bool) -> None:
        super().__init__(list(prompt), next_output=len(prompt) - 1)
        self._prompt_length = len(prompt)
        # The last token is never fed back, so it needs no place in the context.
        self._limit = context + 1 if options.max_tokens is None else min(len(prompt) + options.max_tokens, context + 1)
        self._stop_ids = frozenset() if options.ignore_eos else tokenizer.stop_ids
        self._sampler = Sampler(options, tokenizer.vocabulary.suppressed)
        self._lookup = Lookup() if options.speculate else None
        self._text = TextStream(tokenizer, () if options.stop is None else options.stop, continues=not chat)
        self._pieces: queue.SimpleQueue[Piece | None] = queue.SimpleQueue()
        self._reason: FinishReason | None = None
        self._started = time.perf_counter()
        self._first_token: float | None = None

    @property
    def complete(self) -> bool:
        return self._reason is not None

    def draft(self, room: int) -> list[int]:
        return self._lookup.draft(self.tokens, min(room, self._limit - len(self.tokens) - 1)) if self._lookup else []

    def consume(self, logits: Logits, draft: list[int]) -> None:
        before, text = len(self.tokens), ""
        for row, guess in zip(logits, [*draft, None], strict=True):
            if len(self.tokens) < self._limit:
                text += self._add(self._sampler.sample(row, self.tokens))
            if len(self.tokens) == self._limit:
                self._reason = self._reason or "length"
            if self._reason or self.tokens[-1] != guess:
                break
        self.next_output = len(self.tokens) - 1
        self._first_token = self._first_token or time.perf_counter()
        if self._lookup:
            self._lookup.note(len(draft), len(self.tokens) - before)
        if self._reason:
            self._finish(text, self.tokens[before:], self._reason)
        else:
            self._pieces.put(Piece(text, self.tokens[before:]))

    def out_of_memory(self) -> Error | None:
        if len(self.tokens) == self._prompt_length:
            return super().out_of_memory()
        _log.warning("A reply was cut short at %d tokens of context, because memory ran out.", len(self.tokens))
        self._finish("", [], "length")
        return None

    def _finish(self, text: str, tokens: list[int], reason: FinishReason) -> None:
        assert self._first_token
        text += self._text.flush()
        seconds = self._first_token - self._started, time.perf_counter() - self._first_token
        usage = Usage(self._prompt_length, len(self.tokens) - self._prompt_length, self.cached or 0, *seconds)
        self._pieces.put(Piece(text, tokens, "stop" if self._text.stopped else reason, usage))

    def _add(self, token: int) -> str:
        if token in self._stop_ids:
            self._reason = "stop"
            return ""
        self.tokens.append(token)
        text = self._text.push(token)
        if self._text.stopped:
            self._reason = "stop"
        return text

    def end(self, error: BaseException | None = None) -> None:
        super().end(error)
        self._pieces.put(None)

    def pieces(self) -> Iterator[Piece]:
        """Each as it comes. They can be read once."""
        while True:
            try:
                piece = self._pieces.get(timeout=0.5)  # on Windows, Ctrl-C cannot break a wait without a limit
            except queue.Empty:
                continue
            if piece is None:
                return self.wait()
            yield piece

    def reply(self) -> Reply:
        pieces = list(self.pieces())
        last = pieces[-1]
        assert last.finish_reason and last.usage
        text = "".join(piece.text for piece in pieces)
        return Reply(text, self.tokens[self._prompt_length :], last.finish_reason, last.usage)
