"""/api/embed and /api/embeddings."""

import time

from fastapi import Response

from ferrule.server.ollama.requests import Loading
from ferrule.server.service import Served
from ferrule.server.transport import Json, new_router
from ferrule.server.vectors import Inputs, scored, shortened

router = new_router()


class Embed(Loading):
    HARMLESS = {*Loading.HARMLESS, "prompt"}  # Open WebUI sends the text under both calls' names

    input: Inputs = []
    dimensions: int = 0


class OneEmbedding(Loading):
    HARMLESS = {*Loading.HARMLESS, "input"}

    prompt: str = ""


@router.post("/embed")
async def embed(body: Embed, service: Served) -> Response:
    started, texts = time.perf_counter(), [] if body.input == [""] else body.input
    result = await scored(
        service, body.model, lambda llm: llm.prepare_embed(texts, truncate=body.truncate), body.keep_alive
    )
    figures = {"prompt_eval_count": result.tokens, "total_duration": round((time.perf_counter() - started) * 1e9)}
    head = {"model": result.model} | figures | result.truncation
    return await Json.built(lambda: head | {"embeddings": shortened(result.values, body.dimensions or None).tolist()})


@router.post("/embeddings")
async def one_embedding(body: OneEmbedding, service: Served) -> Response:
    """The older call, whose vector is not scaled to length 1."""
    texts = [body.prompt] if body.prompt else []
    result = await scored(
        service,
        body.model,
        lambda llm: llm.prepare_embed(texts, normalize=False, truncate=body.truncate),
        body.keep_alive,
    )
    return Json({"embedding": result.values.ravel().tolist()} | result.truncation)
