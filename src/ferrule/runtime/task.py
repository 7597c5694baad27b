"""A sequence that the scheduler works on."""

import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error

Logits = NDArray[np.float32]
Guesser = Callable[[list[int], int], list[int]]  # tokens, room -> what may come next


class Task:
    """Subclasses say what becomes of the logits. Only `cancel` and `wait` are for other threads."""

    def __init__(self, tokens: list[int], next_output: int, second_text: int | None = None) -> None:
        self.tokens, self.second_text = tokens, second_text  # where that starts, in a reranker's pair
        self.next_output = next_output  # the first position whose logits are still wanted
        self.cached: int | None = None  # how many tokens were found in the cache, once it has started
        self.resumed_at = 0  # a length at which a later task is sure to take it up
        self.cancelled = False
        self.error: BaseException | None = None
        self.ended = threading.Event()

    @property
    def complete(self) -> bool:
        return self.next_output >= len(self.tokens)

    def draft(self, room: int, model: Guesser | None = None) -> list[int]:
        """A guess at the tokens that come next, which are then run in the same step."""
        return []

    def shortlist(self, drafted: int) -> int | None:
        """So many of each row's greatest logits would do, as CANDIDATEs. None if it needs whole rows."""
        return None

    def consume(self, logits: Logits, draft: list[int]) -> None:
        """Take the logits from `next_output` on, those after each token of the draft included."""
        raise NotImplementedError

    def out_of_memory(self) -> Error | None:
        """The cache cannot grow to hold its tokens. Returns the error to end with, if that is a failure."""
        return Error(
            f"Out of memory: the cache for {len(self.tokens):,} tokens does not fit beside this model. "
            f"--cache-type Q8_0 about halves it, and on a GPU, --context {len(self.tokens)} or more keeps room for it."
        )

    def end(self, error: BaseException | None = None) -> None:
        self.error = error
        self.ended.set()

    def cancel(self) -> None:
        """The task ends before the next step."""
        self.cancelled = True

    def wait(self) -> None:
        while not self.ended.wait(0.5):  # on Windows, Ctrl-C cannot break a wait without a limit
            pass
        if self.error:
            raise self.error


def check_finite(logits: Logits) -> None:
    if not np.isfinite(logits).all():
        raise Error(
            "The model produced numbers that are not finite. Its file is probably damaged or badly converted: "
            "download or convert it again."
        )


class Scoring(Task):
    """Collects the model's result, `width` numbers, at every position from `first` on."""

    def __init__(self, tokens: list[int], width: int, first: int = 0, second_text: int | None = None) -> None:
        super().__init__(tokens, first, second_text)
        self.logits = np.empty((len(tokens) - first, width), np.float32)
        self._first = first

    def consume(self, logits: Logits, draft: list[int]) -> None:
        check_finite(logits)
        self.logits[self.next_output - self._first :][: len(logits)] = logits
        self.next_output += len(logits)


class Averaging(Scoring):
    """Collects one row: the mean of the results at all positions, added in their order however they come."""

    def __init__(self, tokens: list[int], width: int) -> None:
        super().__init__(tokens, width, len(tokens) - 1)
        self.next_output, self._total = 0, np.zeros(width)

    def consume(self, logits: Logits, draft: list[int]) -> None:
        check_finite(logits)
        for row in logits:
            self._total += row
        self.next_output += len(logits)
        self.logits[0] = self._total / len(self.tokens)
