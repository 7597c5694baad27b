"""From logits to a token: bias, penalties, temperature, top-k, top-p, min-p, in that order."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.runtime.constraint import Constraint
from ferrule.runtime.options import Options
from ferrule.runtime.task import Logits, check_finite

_STRETCH = 256  # a running sum is slow, so it goes over the sums of stretches first
_COLUMNS = 1024
_LONGEST_SHORTLIST = 1024
_LOWEST = float(np.finfo(np.float32).min)


class Sampler:
    """Draws one random number a token, so a seed gives the same reply however the steps were batched."""

    def __init__(self, options: Options, suppressed: Sequence[int] = ()) -> None:
        self._options = options
        self._random = random.Random(options.seed)
        self._counts: Counter[int] = Counter()
        bias = {**dict.fromkeys(suppressed, -np.inf), **(options.logit_bias or {})}
        self._biased, self._bias = np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)

    def shortlist(self, history: list[int], drafted: int) -> int | None:
        """How many of the greatest logits are sure to hold its choice, after so many more tokens too."""
        options = self._options
        raises = options.repeat_penalty < 1 or min(options.presence_penalty, options.frequency_penalty) < 0
        if raises or (options.temperature > 0 and not options.top_k) or (self._bias > 0).any():
            return None
        count = max(options.top_k, 1) + 1 + len(set(self._adjusted(history))) + drafted
        return count if count <= _LONGEST_SHORTLIST else None

    def sample(self, logits: Logits, history: list[int], constraint: Constraint | None = None) -> int:
        """Overwrites `logits`, which are a whole row or a shortlist."""
        if logits.dtype.names:
            token = self._among(logits, history)
        else:
            check_finite(logits)
            self._adjust(logits, history)
            token = self._pick(logits, constraint)
        self._counts[token] += 1
        return token

    def _among(self, listed: NDArray[Any], history: list[int]) -> int:
        check_finite(listed["logit"])
        tokens = np.unique(listed["token"].tolist() + self._adjusted(history))
        logits = np.full(len(tokens), -np.inf, np.float32)
        logits[tokens.searchsorted(listed["token"])] = listed["logit"]
        self._adjust(logits, history, tokens.searchsorted)
        return int(tokens[self._pick(logits, None)])

    def _pick(self, logits: Logits, constraint: Constraint | None) -> int:
        token = constraint.forced[0] if constraint and constraint.forced else int(logits.argmax())
        drawn = self._options.temperature > 0 and not (constraint and constraint.forced)
        # The likeliest token of all, if it is allowed, is the likeliest of those allowed.
        if constraint and not constraint.forced and (drawn or not constraint.allows(token)):
            constraint.mask(logits)
            token = int(logits.argmax())
        if logits[token] == -np.inf:
            raise Error("logit_bias rules out every token" + (" that the grammar allows." if constraint else "."))
        return self._draw(logits, logits[token]) if drawn else token

    def _repeated(self, history: list[int]) -> list[int]:
        if self._options.repeat_penalty == 1 or not (last := self._options.repeat_last_n):
            return []
        return history if last < 0 else history[-last:]

    def _adjusted(self, history: list[int]) -> list[int]:
        counted = self._counts if self._options.presence_penalty or self._options.frequency_penalty else ()
        return [*self._biased.tolist(), *self._repeated(history), *counted]

    def _adjust(self, logits: Logits, history: list[int], places: Callable[[Any], Any] = lambda tokens: tokens) -> None:
        options = self._options
        if len(self._biased):
            logits[places(self._biased)] += self._bias
        if repeated := self._repeated(history):
            values = logits[seen := places(repeated)]
            logits[seen] = np.where(values > 0, values / options.repeat_penalty, values * options.repeat_penalty)
        if options.presence_penalty or options.frequency_penalty:
            counts = np.array(list(self._counts.values()), np.float32)
            logits[places(list(self._counts))] -= options.presence_penalty + options.frequency_penalty * counts

    def _draw(self, logits: Logits, greatest: np.float32) -> int:
        options, tokens = self._options, None
        if 0 < options.top_k < len(logits):
            tokens = largest(logits, options.top_k)
        elif options.min_p > 1e-30 and options.top_p == 1:  # a few more than it keeps, whatever the rounding
            tokens = (logits >= greatest + options.temperature * (math.log(options.min_p) - 1)).nonzero()[0]
        odds = logits if tokens is None else logits[tokens]
        with np.errstate(over="ignore"):
            odds -= greatest
            odds *= np.float32(1 / max(options.temperature, 1e-30))
            np.exp(odds, out=odds)
        if options.top_p < 1 or options.min_p > 0:
            kept = _likely(odds, options.top_p, options.min_p)
            tokens, odds = kept if tokens is None else tokens[kept], odds[kept]
        index = _choose(odds, self._random.random())
        return index if tokens is None else int(tokens[index])


def _falling(values: Logits, least: float) -> NDArray[np.int64]:
    """Where the values from `least` up are, greatest first. Equal ones keep their order."""
    places = (values >= least).nonzero()[0]
    return places[(-values[places]).argsort(kind="stable")]


def largest(values: Logits, count: int) -> NDArray[np.int64]:
    """Where so many of the greatest values are, greatest first."""
    some = values
    if count <= _COLUMNS // 4 and len(values) >= _COLUMNS:  # the greatest of each column give a bound, far more cheaply
        some = values[: len(values) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
    # A grammar may leave fewer than `count`, and then all the others would be sorted.
    return _falling(values, max(float(np.partition(some, -count)[-count]), _LOWEST))[:count]


def _likely(odds: Logits, top_p: float, min_p: float) -> NDArray[np.int64]:
    """`odds` are relative to the likeliest token's."""
    if top_p == 1:
        return (odds >= min_p).nonzero()[0]
    goal = top_p * float(odds.sum(dtype=np.float64))
    for floor in (1e-2, 1e-4, 1e-6, 0):  # sort no more of the tail than it takes
        order = _falling(odds, max(floor, min_p))
        running = odds[order].cumsum(dtype=np.float64)
        if running[-1] >= goal or floor <= min_p:
            break
    return order[: running.searchsorted(goal) + 1]


def _choose(odds: Logits, uniform: float) -> int:
    """The index at which that fraction of the total is passed."""
    if len(odds) <= _STRETCH:
        return _passing(odds, uniform)[0]
    sums = np.add.reduceat(odds, np.arange(0, len(odds), _STRETCH))
    stretch, within = _passing(sums, uniform)
    return stretch * _STRETCH + _passing(odds[stretch * _STRETCH :][:_STRETCH], within)[0]


def _passing(odds: Logits, fraction: float) -> tuple[int, float]:
    """The index, never one with no chance, and how far into its own share the fraction lies."""
    running = odds.cumsum(dtype=np.float64)
    goal = min(fraction * running[-1], math.nextafter(running[-1], 0))
    index = int(running.searchsorted(goal, side="right"))
    before = running[index - 1] if index else 0
    return index, (goal - before) / (running[index] - before)
