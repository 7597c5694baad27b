"""One reply, token by token."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass

from ferrule.base.errors import Error
from ferrule.runtime.constraint import Constraint
from ferrule.runtime.logprobs import logprob
from ferrule.runtime.mailbox import Mailbox
from ferrule.runtime.options import Options
from ferrule.runtime.replies import FinishReason, Logprob, Piece, Usage
from ferrule.runtime.sampling import Sampler
from ferrule.runtime.speculation import Lookup
from ferrule.runtime.task import Guesser, Logits, Task
from ferrule.text.reader import Reader
from ferrule.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """A prompt, and what follows from it for the reply."""

    ids: list[int]
    reader: Reader
    constraint: Constraint | None = None
    suppressed: tuple[int, ...] = ()  # tokens that are never sampled
    truncated: int = 0  # how many the prompt has lost


class Generation(Task):
    def __init__(self, prepared: Prepared, options: Options, tokenizer: Tokenizer, context: int) -> None:
        prompt = prepared.ids
        super().__init__(list(prompt), next_output=0 if options.prompt_logprobs else len(prompt) - 1)
        self.mailbox, self.truncated = Mailbox(), prepared.truncated
        self._reader, self._constraint = prepared.reader, prepared.constraint
        self._tokenizer, self._alternatives = tokenizer, options.logprobs
        self._prompt_logprobs = [Logprob(prompt[0], tokenizer.piece(prompt[0]), None)] * options.prompt_logprobs
        self._logprobs: list[Logprob] = []
        self._prompt_length = len(prompt)
        # The last token is never fed back, so it needs no place in the context.
        self._limit = context + 1 if options.max_tokens is None else min(len(prompt) + options.max_tokens, context + 1)
        self._stop_ids = frozenset() if options.ignore_eos else tokenizer.stop_ids
        self._sampler = Sampler(options, [*tokenizer.vocabulary.suppressed, *prepared.suppressed])
        self._lookup = Lookup() if options.speculate else None
        self._reason: FinishReason | None = None
        self._started = time.perf_counter()
        self._first_token: float | None = None

    @property
    def complete(self) -> bool:
        return self._reason is not None

    def draft(self, room: int, model: Guesser | None = None) -> list[int]:
        if not self._lookup:
            return []
        room = min(room, self._limit - len(self.tokens) - 1)
        guess = self._lookup.draft(self.tokens, room, model)
        if not self._constraint:
            return guess
        forced, guess = self._constraint.forced[: max(room, 0)], self._constraint.allowed_start(guess)
        return guess if guess[: len(forced)] == forced else forced

    def shortlist(self, drafted: int) -> int | None:
        if self._constraint or self._alternatives is not None or self.next_output < len(self.tokens) - 1:
            return None
        return self._sampler.shortlist(self.tokens, drafted)

    def consume(self, logits: Logits, draft: list[int]) -> None:
        if not len(logits := self._score_prompt(logits)):
            return
        before, certain = len(self.tokens), self._constraint and len(draft) <= len(self._constraint.forced)
        for row, guess in zip(logits, [*draft, None], strict=True):
            if len(self.tokens) < self._limit:
                self._add(row)
            if len(self.tokens) == self._limit:
                self._reason = self._reason or "length"
            if self._reason or self.tokens[-1] != guess:
                break
        self.next_output = len(self.tokens) - 1
        self._first_token = self._first_token or time.perf_counter()
        if self._lookup:
            self._lookup.note(0 if certain else len(draft), len(self.tokens) - before)
        if self._reason:
            self._finish(self.tokens[before:], self._reason)
        else:
            self._send(self.tokens[before:])

    def out_of_memory(self) -> Error | None:
        if len(self.tokens) == self._prompt_length:
            return super().out_of_memory()
        _log.warning("A reply was cut short at %d tokens of context, because memory ran out.", len(self.tokens))
        self._finish([], "length")
        return None

    def end(self, error: BaseException | None = None) -> None:
        super().end(error)
        self.mailbox.put(None)

    def _score_prompt(self, logits: Logits) -> Logits:
        """Returns the rows that follow the prompt's last token."""
        following = self.tokens[self.next_output + 1 : self.next_output + 1 + len(logits)]
        for row, token in zip(logits, following, strict=False):
            self._prompt_logprobs.append(logprob(row, token, self._alternatives or 0, self._tokenizer))
        self.next_output += len(following)
        return logits[len(following) :]

    def _add(self, logits: Logits) -> None:
        constraint = self._constraint
        token = self._sampler.sample(logits if self._alternatives is None else logits.copy(), self.tokens, constraint)
        if token in self._stop_ids:
            self._reason = "stop"
            return
        self.tokens.append(token)
        if self._alternatives is not None:
            self._logprobs.append(logprob(logits, token, self._alternatives, self._tokenizer))
        self._reader.push(token)
        if constraint:
            constraint.advance(token)
        if self._reader.done or (constraint and constraint.finished):
            self._reason = "stop"

    def _finish(self, tokens: list[int], reason: FinishReason) -> None:
        assert self._first_token
        reader = self._reader
        reader.finish()
        if reader.stops.matched or reason == "stop":
            reason = "tool_calls" if reader.called else "stop"
        counts = self._prompt_length, len(self.tokens) - self._prompt_length, self.cached or 0
        seconds = self._first_token - self._started, time.perf_counter() - self._first_token
        self._send(tokens, reason, Usage(*counts, *seconds, self.truncated, reader.reasoning_tokens))

    def _send(self, tokens: list[int], reason: FinishReason | None = None, usage: Usage | None = None) -> None:
        text, reasoning, calls = self._reader.take()
        scores = self._logprobs, self._prompt_logprobs
        self.mailbox.put(Piece(text, tokens, reason, usage, reasoning, calls, *scores, self._reader.stops.matched))
        self._logprobs, self._prompt_logprobs = [], []
