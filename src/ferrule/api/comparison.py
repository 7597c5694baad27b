"""How far models stray from a base model on a text. The windows and the figures are those of llama-perplexity."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule import gguf
from ferrule.api.llm import LLM
from ferrule.base.errors import Error
from ferrule.base.machine import free_memory
from ferrule.base.progress import progress_bar
from ferrule.models.dialects import standard
from ferrule.runtime.engine import IDLE_CACHE_BYTES
from ferrule.text.tokenizer import Tokenizer

_ROWS_AT_ONCE = 8  # of log-probabilities, which then stay in the processor's cache


class Estimate(NamedTuple):
    mean: float
    error: float  # standard error of the mean

    @staticmethod
    def of(samples: Sequence[float]) -> Estimate:
        return Estimate(float(np.mean(samples)), float(np.std(samples, ddof=1) / np.sqrt(len(samples))))


@dataclass
class Score:
    """One model's results, a value for each scored token."""

    path: Path
    size: int  # in bytes, of all its shards
    surprises: list[float] = field(default_factory=list)  # minus the log-probability of the text's next token
    divergences: list[float] = field(default_factory=list)  # KL(base || this)
    agreements: list[float] = field(default_factory=list)  # 1 where the likeliest token is the base's

    @property
    def perplexity(self) -> Estimate:
        mean, error = Estimate.of(self.surprises)
        return Estimate(float(np.exp(mean)), float(np.exp(mean)) * error)

    def add(self, base: NDArray[np.float32], own: NDArray[np.float32], following: Sequence[int]) -> None:
        for start in range(0, len(base), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            p, q = _log_softmax(base[rows]), _log_softmax(own[rows])
            self.surprises += (-q[np.arange(len(q)), following[rows]]).tolist()
            self.divergences += (np.exp(p) * (p - q)).sum(axis=1).tolist()
            self.agreements += (p.argmax(axis=1) == q.argmax(axis=1)).tolist()


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def compare(
    paths: Sequence[Path], text: str, window: int, most: int | None, load: Callable[[Path], LLM]
) -> list[Score]:
    """Score each model, the first being the base, on the second half of each window of the text."""
    scores = []
    with gguf.open(paths[0]) as file:
        tokenizer = Tokenizer(standard(file).metadata)
    for path in paths:
        with gguf.open(path) as file:
            if standard(file).metadata.get("tokenizer.ggml.tokens") != tokenizer.vocabulary.tokens:
                raise Error(f"{path} and {paths[0]} have different vocabularies, so their outputs cannot be compared.")
            scores.append(Score(path, sum(shard.stat().st_size for shard in file.paths)))
    windows, first = windows_of(tokenizer, text, window, "Add text, or lower --context.")[:most], window // 2
    with load(paths[0]) as base, progress_bar("Scoring", len(windows) * len(paths), "items") as advance:
        for group in _fitting_together(scores):
            with contextlib.ExitStack() as stack:
                models = [base if score is scores[0] else stack.enter_context(load(score.path)) for score in group]
                for ids in windows:
                    expected = base.logits(ids[:-1], first)
                    for score, model in zip(group, models, strict=True):
                        own = expected if model is base else model.logits(ids[:-1], first)
                        score.add(expected, own, ids[first + 1 :])
                        advance(1)
    return scores


def windows_of(tokenizer: Tokenizer, text: str, size: int, remedy: str) -> list[list[int]]:
    """A model that expects BOS gets it in place of each window's first token."""
    opening = tokenizer.encode_prompt("")
    ids = opening + tokenizer.encode(text)
    if len(ids) < size:
        raise Error(f"The text has {len(ids)} tokens, and one window takes {size}. {remedy}")
    return [opening + ids[start + len(opening) : start + size] for start in range(0, len(ids) - size + 1, size)]


def _fitting_together(scores: list[Score]) -> Iterator[list[Score]]:
    """The base's logits are too many to keep, so it runs again beside each group of models that memory can hold."""
    group, room = scores[:1], (budget := free_memory() // 2)
    for score in scores[1:]:
        if (needed := score.size + IDLE_CACHE_BYTES) > room and room < budget:
            yield group
            group, room = [], budget
        group.append(score)
        room -= needed
    yield group
