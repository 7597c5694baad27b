"""The token sequences that are embedded or ranked."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.api.prompts import PromptTooLong
from ferrule.base.errors import Error
from ferrule.runtime.engine import Engine
from ferrule.runtime.task import Averaging, Scoring
from ferrule.text.tokenizer import Tokenizer

Floats = NDArray[np.float32]


class Encoded(NamedTuple):
    tokens: list[int]
    second_text: int | None = None  # where it starts
    truncated: int = 0  # tokens left out


class Scores:
    """Texts that are checked and tokenized, from `LLM.prepare_embed` or `LLM.prepare_rerank`."""

    def __init__(
        self,
        engine: Engine,
        inputs: list[Encoded],
        width: int,
        finish: Callable[[Floats], Floats],
        averaged: bool = False,
    ) -> None:
        self.tokens = sum(len(each.tokens) for each in inputs)
        self.truncated_tokens = sum(each.truncated for each in inputs)
        self._tasks = [
            Averaging(each.tokens, width)
            if averaged
            else Scoring(each.tokens, width, len(each.tokens) - 1, each.second_text)
            for each in inputs
        ]
        self._engine, self._width, self._finish = engine, width, finish
        self._started = self._cancelled = False

    def run(self) -> Floats:
        """It can be called once."""
        if self._started:
            raise Error("These texts have been run already. Prepare them again.")
        self._started = True
        self._engine.run(self._tasks)
        if self._cancelled:
            raise Error("The request was cancelled.")
        return self._finish(np.array([task.logits[0] for task in self._tasks], np.float32).reshape(-1, self._width))

    def cancel(self) -> None:
        """From any thread. It takes effect before the next step."""
        self._cancelled = True
        for task in self._tasks:
            task.cancel()


def unit_rows(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)


class Inputs:
    def __init__(self, tokenizer: Tokenizer, context: int, truncate: bool) -> None:
        self._tokenizer, self._context, self._truncate = tokenizer, context, truncate

    def alone(self, texts: Iterable[str]) -> list[Encoded]:
        return self._framed(self._tokenizer.opening, texts, self._tokenizer.closing)

    def paired(self, query: str, documents: Iterable[str], template: object) -> list[Encoded]:
        """A model that answers yes or no has a template, with the places {query} and {document}."""
        tokenizer = self._tokenizer
        if template is None:
            before = tokenizer.opening + tokenizer.encode(query) + tokenizer.between
            return self._framed(before, documents, tokenizer.closing, len(before))
        if not isinstance(template, str) or not 0 <= template.find("{query}") < template.find("{document}"):
            raise Error("The model's template for reranking must have {query} and then {document}.")
        if not isinstance(query, str):
            raise Error(f"The query must be a str, not {type(query).__name__}.")
        # The users' text joins the plain text around it only after the control tokens have been found.
        parts = tokenizer.controls.split(template)

        def filled(document: str) -> list[int]:
            return tokenizer.encode_parts(
                [_filled(each, query, document) if isinstance(each, str) else each for each in parts]
            )

        return [self._shortened(index, each, filled) for index, each in enumerate(_listed(documents))]

    def _framed(
        self, before: list[int], texts: Iterable[str], after: list[int], second: int | None = None
    ) -> list[Encoded]:
        room, framed = self._context - len(before) - len(after), []
        for index, own in enumerate(self._tokenizer.encode_inputs(_listed(texts))):
            if len(own) > room and (not self._truncate or room < 1):
                raise self._too_long(index, self._context - room + len(own))
            if not (tokens := before + own[:room] + after):
                raise Error(f"Text {index} is empty, and this model needs at least one token.")
            framed.append(Encoded(tokens, second, max(len(own) - room, 0)))
        return framed

    def _shortened(self, index: int, document: str, filled: Callable[[str], list[int]]) -> Encoded:
        whole = len(tokens := filled(document))
        while (excess := len(tokens) - self._context) > 0:
            if not self._truncate or not document:
                raise self._too_long(index, len(tokens))
            document = self._tokenizer.decode(self._tokenizer.encode(document)[:-excess]).rstrip("\ufffd")
            tokens = filled(document)
        return Encoded(tokens, None, whole - len(tokens))

    def _too_long(self, index: int, tokens: int) -> Error:
        remedy = "Shorten the query." if self._truncate else "Split it, or pass truncate=True to cut off its end."
        message = f"Text {index} comes to {tokens:,} tokens, and the context holds {self._context:,}. {remedy}"
        return PromptTooLong(message, tokens, self._context)


def _filled(text: str, query: str, document: str) -> str:
    return re.sub(r"\{query\}|\{document\}", lambda place: query if place[0] == "{query}" else document, text)


def _listed(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise Error(f"Expected a list of texts, not {type(texts).__name__}. Put a single text in a list.")
    listed = list(texts)
    if wrong := [type(text).__name__ for text in listed if not isinstance(text, str)]:
        raise Error(f"Each text must be a str, not {wrong[0]}.")
    return listed
