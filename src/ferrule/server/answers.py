"""The one request that every API's adapter makes, and the one stream of pieces that it reads."""

from __future__ import annotations

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.concurrency import run_in_threadpool

from ferrule.api.llm import LLM
from ferrule.api.prompts import Prompt, is_chat
from ferrule.api.request import Request
from ferrule.base.errors import Error
from ferrule.runtime.options import TemplateNames
from ferrule.runtime.replies import Piece, Reply
from ferrule.server.residents import Resident
from ferrule.server.service import Service
from ferrule.server.settings import MOST_CHOICES, MOST_PROMPT_LOGPROBS
from ferrule.store.catalog import Model

STREAM_PACE = 1 / 60  # seconds. Tokens that come faster than a screen can show them share a chunk.
_EFFORTS = {"none": False, "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass(frozen=True)
class Ask:
    model: str
    prompts: Sequence[Prompt]
    options: Mapping[str, Any]  # keywords of `LLM.prepare`. They override the model's stored ones,
    defaults: Mapping[str, Any]  # and those override the API's.
    effort: str | bool | None = None  # of reasoning, for a model that does reason
    n: int = 1  # replies to each prompt
    keep_alive: float | None = None
    echo: bool = False


@dataclass
class Answer:
    """The replies to an `Ask`, numbered by prompt and then by `n`. Iterating gives their pieces as they come."""

    model: str
    prompt_ids: list[list[int]]
    echoes: list[str]  # each prompt as text, if that was asked for
    load_seconds: float
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))
    inbox: asyncio.Queue[tuple[int, Piece] | Exception] = field(default_factory=asyncio.Queue)

    async def __aiter__(self) -> AsyncIterator[tuple[int, Piece]]:
        unfinished = len(self.prompt_ids)
        while unfinished:
            if isinstance(item := await self.inbox.get(), Exception):
                raise item
            unfinished -= item[1].finish_reason is not None
            yield item

    async def replies(self) -> list[Reply]:
        pieces: list[list[Piece]] = [[] for _ in self.prompt_ids]
        async for index, piece in self:
            pieces[index].append(piece)
        return await run_in_threadpool(lambda: list(map(Reply.of, pieces)))


@contextlib.asynccontextmanager
async def answering(service: Service, ask: Ask, *, stream: bool = False) -> AsyncIterator[Answer]:
    """Whatever is wrong with the request is raised before the block. Leaving the block cancels what is unfinished."""
    if (count := len(ask.prompts) * ask.n) > MOST_CHOICES:
        raise Error(f"The request asks for {count:,} replies, and the limit for prompts times `n` is {MOST_CHOICES}.")
    started, model = time.perf_counter(), await service.find(ask.model)
    async with contextlib.AsyncExitStack() as stack:
        resident = await stack.enter_async_context(service.use(model, LLM, ask.keep_alive))
        loading, llm = time.perf_counter() - started, resident.loaded
        requests = await service.tokenizing(_prepared, llm, model, ask)
        for request in requests:
            request.pace(STREAM_PACE if stream else math.inf)
        ids = [request.prompt_ids for request in requests]
        echoes = await run_in_threadpool(lambda: [_echo(llm, each) for each in ask.prompts]) if ask.echo else []
        answer = Answer(ask.model or model.name, ids, echoes, loading)
        # The model is held by a task of its own, so that a client that reads slowly keeps nobody waiting.
        work = asyncio.create_task(_work(service, resident, requests, answer, stack.pop_all()))
    try:
        yield answer
    finally:
        for request in requests:
            request.cancel()
        # A task that is cancelled before its first step never runs, and so would not let go of the model.
        asyncio.get_running_loop().call_soon(work.cancel)


async def count_tokens(service: Service, ask: Ask) -> int:
    """Of the first prompt, even if it is over the context."""

    def count(llm: LLM) -> int:
        prompts, options = _with_preset(llm, model, ask)
        shaping = {name: options[name] for name in TemplateNames.__annotations__ if name in options}
        return len(llm.prompt_ids(prompts[0], **shaping))

    async with service.use(model := await service.find(ask.model), LLM) as resident:
        return await service.tokenizing(count, resident.loaded)


def _with_preset(llm: LLM, model: Model, ask: Ask) -> tuple[list[Prompt], dict[str, Any]]:
    options = {"max_tokens": None, **ask.defaults, **model.preset.options, **ask.options}
    if ask.effort is not None and "thinking" in llm.capabilities:
        options["think"] = _EFFORTS.get(str(ask.effort), ask.effort)
    prompts: Sequence[Any] = ask.prompts
    return [model.preset.conversation(each) if is_chat(each) else each for each in prompts], options


def _prepared(llm: LLM, model: Model, ask: Ask) -> list[Request]:
    prompts, options = _with_preset(llm, model, ask)
    requests, scored = [], 0
    for prompt in prompts:
        requests += llm.prepare_several(prompt, ask.n, **options)
        scored += ask.n * len(requests[-1].prompt_ids) * (1 + (options.get("logprobs") or 0))
        if options.get("prompt_logprobs") and scored > MOST_PROMPT_LOGPROBS:
            raise Error(f"The limit for a request is {MOST_PROMPT_LOGPROBS:,} log-probabilities of prompts.")
    return requests


def _echo(llm: LLM, prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else llm.detokenize(prompt)


async def _work(
    service: Service, resident: Resident[LLM], requests: list[Request], answer: Answer, hold: contextlib.AsyncExitStack
) -> None:
    async def pump(index: int, request: Request) -> None:
        name, end = resident.model.name, "cancelled"
        try:
            async with resident.turns:
                async for piece in request:
                    answer.inbox.put_nowait((index, piece))
                    if piece.usage and piece.finish_reason:
                        end = piece.finish_reason
                        service.metrics.record(name, piece.usage)
        except Exception as error:
            end = "error"
            answer.inbox.put_nowait(error)
        finally:
            service.metrics.replies.labels(name, end).inc()

    async with hold, asyncio.TaskGroup() as group:
        for index, request in enumerate(requests):
            group.create_task(pump(index, request))
