"""Guessing a reply's next tokens with a smaller model, for as long as that saves time."""

import time
from collections import deque

import numpy as np

from ferrule.runtime.pages import common_length
from ferrule.runtime.task import Logits, Task
from ferrule.runtime.task_queue import TaskQueue

_MOST_TOKENS = 7
_LEAST_CONFIDENCE = 0.3  # that all of a guess is right
_TRYING_SHARE = 0.015  # of the time may be lost to guessing, to learn whether it has begun to pay
# In plain steps. One slow step, which compiled a kernel or read a prompt, must not end all guessing.
_MOST_LOSS, _MOST_CREDIT = 2, 8


class _Guess(Task):
    """The likeliest tokens, until the model is unsure of them."""

    def __init__(self, tokens: list[int], count: int, vocabulary: int) -> None:
        super().__init__(list(tokens), len(tokens) - 1)
        self.resumed_at = len(tokens)
        self._limit, self._vocabulary, self._confidence = len(tokens) + count, vocabulary, 1.0

    @property
    def complete(self) -> bool:
        return len(self.tokens) == self._limit or not self._confidence >= _LEAST_CONFIDENCE

    def consume(self, logits: Logits, draft: list[int]) -> None:
        row = logits[0, : self._vocabulary]
        self.tokens.append(token := int(row.argmax()))
        self.next_output += 1
        with np.errstate(all="ignore"):
            self._confidence /= float(np.exp(row - row[token]).sum())


class DraftModel:
    """It has a scheduler of its own, whose cache of prefixes takes back wrong guesses.

    It keeps an account in seconds: accepted tokens earn the steps that they save, and guessing pays what it takes.
    """

    def __init__(self, scheduler: TaskQueue, vocabulary: int, context: int) -> None:
        """`vocabulary` is the number of tokens that both models have."""
        self._scheduler, self._vocabulary, self._context = scheduler, vocabulary, context
        self._plain_steps: deque[float] = deque(maxlen=4)  # their seconds
        self._credit = self._spent = 0.0
        self._asked = False
        self._open: list[tuple[list[int], int, list[int]]] = []  # a reply's tokens, how many it had, and the guess

    def guess(self, tokens: list[int], room: int) -> list[int]:
        count, self._asked = min(room, _MOST_TOKENS, self._context - len(tokens)), True
        if count < 1 or self._credit < 0 or len(self._plain_steps) < 2 or max(tokens) >= self._vocabulary:
            return []
        start, task = time.perf_counter(), _Guess(tokens, count, self._vocabulary)
        self._scheduler.add(task)
        try:
            while not self._scheduler.idle:
                self._scheduler.step()
        except Exception as error:  # left in the queue, this guess would fail every later one
            self._scheduler.abandon(error)
            raise
        self._spent += time.perf_counter() - start
        self._open.append((tokens, len(tokens), task.tokens[len(tokens) :]))
        return task.tokens[len(tokens) :]

    def settle(self, seconds: float, runs: int, rows: int) -> None:
        """After each step of the large model, which took so long."""
        if rows == runs:
            self._plain_steps.append(seconds)
        plain = min(self._plain_steps, default=0)
        gain, self._asked = _TRYING_SHARE * plain * self._asked, False
        if self._open:
            right = sum(common_length(guess, tokens[length:]) for tokens, length, guess in self._open)
            gain += max(right * plain / runs - self._spent - max(seconds - plain, 0), -_MOST_LOSS * plain)
        self._credit, self._spent = min(self._credit + gain, _MOST_CREDIT * plain), 0
        self._open.clear()
