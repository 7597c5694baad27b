"""Guessing a reply's next tokens with a smaller model, for as long as that saves time."""

from collections import deque
from time import perf_counter

import numpy as np

from ferrule.runtime.pages import common_length
from ferrule.runtime.task import Logits, Task
from ferrule.runtime.task_queue import TaskQueue

_MOST_TOKENS = 7
_LEAST_CONFIDENCE = 0.3  # that all of a guess is right
_TRYING_SHARE = 0.01  # of the time goes to each account, so that it is tried again
# In plain steps. One slow step, which compiled a kernel, must not end all guessing.
_MOST_LOSS, _MOST_CREDIT = 2, 8
_FIRST_FUNDS, _MOST_FUNDS = 200, 2000
READING_ROWS = 128  # of a prompt, in each step of the large model
_ROWS_OF_A_GUESS = 32  # a step of more is reading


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

    It keeps two accounts, in plain steps of the large model. Guesses need *credit*: accepted tokens earn the steps that
    they save, less the time that guessing takes. Reading prompts needs *funds*, which those gains fill.
    """

    def __init__(self, scheduler: TaskQueue, vocabulary: int, context: int) -> None:
        """`vocabulary` is the number of tokens that both models have."""
        self._scheduler, self._vocabulary, self._context = scheduler, vocabulary, context
        self._plain_steps: deque[float] = deque(maxlen=4)  # their seconds
        self._credit, self._funds = 0.0, float(_FIRST_FUNDS)
        # Of the step under way
        self._asked, self._guessing, self._reading = False, 0.0, 0.0  # seconds
        self._open: list[tuple[list[int], int, list[int]]] = []  # a reply's tokens, how many it had, and the guess

    def guess(self, tokens: list[int], room: int) -> list[int]:
        """Nothing, while it is still reading them."""
        count, self._asked = min(room, _MOST_TOKENS, self._context - len(tokens)), True
        affordable = min(self._credit, self._funds) >= 0 and len(self._plain_steps) > 1 and not self._reading
        if count < 1 or not affordable or max(tokens) >= self._vocabulary:
            return []
        start, task = perf_counter(), _Guess(tokens, count, self._vocabulary)
        self._scheduler.add(task)
        try:
            self._scheduler.step()
            if len(tokens) - (task.cached or 0) > _ROWS_OF_A_GUESS:
                self._reading, start = perf_counter() - start, perf_counter()
                if len(task.tokens) == len(tokens):
                    task.cancel()  # what it has read stays in its cache
            while not self._scheduler.idle:
                self._scheduler.step()
        except Exception as error:  # left in the queue, this guess would fail every later one
            self._scheduler.abandon(error)
            raise
        if guess := task.tokens[len(tokens) :]:
            self._guessing += perf_counter() - start
            self._open.append((tokens, len(tokens), guess))
        return guess

    def settle(self, seconds: float, runs: int, rows: int) -> None:
        """After each step of the large model, which took so long."""
        if rows == runs:
            self._plain_steps.append(seconds)
        plain, gain = min(self._plain_steps, default=seconds), _TRYING_SHARE * self._asked
        if self._open:
            right = sum(common_length(guess, tokens[length:]) for tokens, length, guess in self._open)
            gain += max(right / runs - (self._guessing + max(seconds - plain, 0)) / plain, -_MOST_LOSS)
        self._credit = min(self._credit + gain, _MOST_CREDIT)
        self._funds = min(self._funds + max(gain, 0) - self._reading / plain, _MOST_FUNDS)
        self._asked, self._guessing, self._reading, self._open = False, 0, 0, []
