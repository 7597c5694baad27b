"""/v1/embeddings, and /v1/rerank as Jina and Cohere have it."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Response
from pydantic import Field, field_validator

from ferrule.server.service import Served
from ferrule.server.settings import MOST_TEXTS
from ferrule.server.shapes import Duration, Many, Shape
from ferrule.server.transport import Json, new_router
from ferrule.server.vectors import Inputs, scored, shortened

router = new_router()


class _Scoring(Shape):
    HARMLESS = {"user"}

    model: str = ""
    truncate: bool = False
    keep_alive: Duration | None = None


class Embedding(_Scoring):
    input: Inputs
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"

    @field_validator("input", mode="before")
    @classmethod
    def _no_tokens(cls, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], int | list):
            raise ValueError(
                "Send text. Token ids are refused, since clients make them with OpenAI's tokenizer and not this "
                "model's. In LangChain, set check_embedding_ctx_length=False"
            )
        return value


class _Document(Shape):
    text: str


class Ranking(_Scoring):
    query: str
    documents: Annotated[Many[str | _Document], Field(max_length=MOST_TEXTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False


@router.post("/embeddings")
async def embeddings(body: Embedding, service: Served) -> Response:
    result = await scored(
        service, body.model, lambda llm: llm.prepare_embed(body.input, truncate=body.truncate), body.keep_alive
    )

    def answer() -> object:
        packed, rows = body.encoding_format == "base64", shortened(result.values, body.dimensions).astype("<f4")
        written = (base64.b64encode(row.tobytes()).decode() if packed else row.tolist() for row in rows)
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)]
        usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens} | result.truncation
        return {"object": "list", "model": result.model, "data": data, "usage": usage}

    return await Json.built(answer)


@router.post("/rerank")
async def rerank(body: Ranking, service: Served) -> Response:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    result = await scored(
        service, body.model, lambda llm: llm.prepare_rerank(body.query, texts, truncate=body.truncate), body.keep_alive
    )
    results = [
        {"index": index, "relevance_score": float(result.values[index])}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in np.argsort(-result.values, kind="stable")[: body.top_n].tolist()
    ]
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens} | result.truncation
    return await Json.built(lambda: {"object": "list", "model": result.model, "results": results, "usage": usage})
