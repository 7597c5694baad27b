"""Embeddings and ranks, for every API that asks for them."""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import anyio
from pydantic import Field

from ferrule.api.llm import LLM
from ferrule.api.texts import Floats, Scores, unit_rows
from ferrule.base.errors import whole_number
from ferrule.server.service import Service
from ferrule.server.settings import MOST_TEXTS
from ferrule.server.shapes import Many, Object, text_or

Inputs = Annotated[Many[str], Field(max_length=MOST_TEXTS), text_or(list[str], str)]


class Scored(NamedTuple):
    model: str
    values: Floats
    tokens: int
    truncation: Object  # to be added to the answer, and empty if nothing was left out


async def scored(service: Service, name: str, prepare: Callable[[LLM], Scores], keep_alive: float | None) -> Scored:
    async with service.use(model := await service.find(name), LLM, keep_alive) as resident:
        scores = await service.tokenizing(prepare, resident.loaded)
        try:
            values = await anyio.to_thread.run_sync(scores.run, limiter=resident.turns, abandon_on_cancel=True)
        finally:
            scores.cancel()
    truncation = {"truncated_tokens": scores.truncated_tokens} if scores.truncated_tokens else {}
    return Scored(name or model.name, values, scores.tokens, truncation)


def shortened(vectors: Floats, dimensions: int | None) -> Floats:
    if dimensions is None:
        return vectors
    return unit_rows(vectors[:, : whole_number("dimensions", dimensions, 1, vectors.shape[1])])
