"""From what a caller gives to the tokens that the model reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error, whole_number
from ferrule.text.messages import Message

Ids = Sequence[int] | NDArray[np.integer[Any]]
Prompt = str | Ids | Sequence[Message]


class PromptTooLong(Error):
    """A prompt, or a text to embed or rerank, has more tokens than the context holds."""

    def __init__(self, message: str, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def checked_ids(ids: object, vocabulary: int) -> list[int]:
    listed = ids.tolist() if isinstance(ids, np.ndarray) else ids
    if not isinstance(listed, list | tuple | range):
        raise Error(f"Expected a list of token ids, not {type(ids).__name__}.")
    for token in listed:
        if type(token) is not int or not 0 <= token < vocabulary:
            whole_number("A token id", token, 0, vocabulary - 1)
    return [int(token) for token in listed]


def fitting(tokens: list[int], context: int) -> list[int]:
    if not tokens:
        raise Error("The prompt is empty, and the model needs at least one token to go on from.")
    if len(tokens) > context:
        raise PromptTooLong(
            f"The prompt has {len(tokens)} tokens, and the context holds {context}. "
            "Shorten it or start a new chat, or load the model with a larger context.",
            len(tokens),
            context,
        )
    return tokens
