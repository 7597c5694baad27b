"""Answering requests with the server's own routes, without HTTP."""

import contextlib
import itertools
import queue
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from anyio.from_thread import start_blocking_portal
from fastapi import Response

from ferrule.base.errors import unknown_name
from ferrule.batch.request_file import Envelope
from ferrule.batch.rows import Outcome, Work, Worker, failure
from ferrule.server.descriptions import use_of
from ferrule.server.errors import Refusal
from ferrule.server.openai import chat, completions, embeddings, responses
from ferrule.server.openai.response_input import ResponseRequest
from ferrule.server.service import Service
from ferrule.server.settings import Settings
from ferrule.server.shapes import Shape, checked, parse

_ROUTES: dict[str, tuple[type[Shape], Callable[[Any, Service], Awaitable[Response]]]] = {
    "/v1/chat/completions": (chat.ChatCompletion, chat.chat_completion),
    "/v1/completions": (completions.Completion, completions.completion),
    "/v1/responses": (ResponseRequest, responses.create_response),
    "/v1/embeddings": (embeddings.Embedding, embeddings.embeddings),
    "/v1/rerank": (embeddings.Ranking, embeddings.rerank),
}
_TELLING_FIELDS = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "documents": "/v1/rerank"}
_MOOT = "model", "stream", "keep_alive"  # the job's model answers every row, whole
_IDLE_TOKENS = 2048  # rows that share a prefix come one after another, so older ones are not worth their memory


@contextlib.contextmanager
def request_worker(settings: Settings) -> Iterator[Worker]:
    """For the first of `settings.models`. Several threads may call the worker, and share its batch."""
    service = Service(replace(settings, idle_tokens=_IDLE_TOKENS))
    embeds = use_of(service.named[0]) == "embed"

    async def answer(work: Work) -> Outcome:
        try:
            return Outcome(work.number, False, await _answer(service, parse(Envelope, work.content), embeds))
        except Exception as error:
            return failure(work.number, error)

    def answer_all(rows: Iterable[Work]) -> Generator[Outcome, None, None]:
        rows, under_way, ended = iter(rows), set[Future[Outcome]](), queue.SimpleQueue[Future[Outcome]]()
        try:
            while True:
                # As many wait as run, checked and tokenized, so that a place in the batch is filled at once.
                for work in itertools.islice(rows, 2 * settings.parallel - len(under_way)):
                    under_way.add(future := portal.start_task_soon(answer, work))
                    future.add_done_callback(ended.put)
                if not under_way:
                    return
                with contextlib.suppress(queue.Empty):
                    under_way.remove(future := ended.get(timeout=0.5))  # on Windows, Ctrl-C cannot break a long wait
                    yield future.result()
        finally:
            for future in under_way:
                future.cancel()

    with start_blocking_portal() as portal:
        portal.call(service.load, service.named[0])
        with service.residents.in_memory[0].loaded:
            yield answer_all


async def _answer(service: Service, envelope: Envelope, embeds: bool) -> bytes:
    shape, route = _ROUTES[_url(envelope, embeds)]
    body = {name: value for name, value in envelope.body.items() if name not in _MOOT}
    if shape is ResponseRequest:
        if body.get("previous_response_id"):
            raise Refusal(400, "Rows run in any order, so send the whole conversation.", param="previous_response_id")
        body["store"] = False
    return bytes((await route(checked(shape, body), service)).body)


def _url(envelope: Envelope, embeds: bool) -> str:
    if envelope.url:
        if (url := "/v1/" + envelope.url.strip("/ ").removeprefix("v1/")) not in _ROUTES:
            raise unknown_name("url", envelope.url[:100], _ROUTES)
        return url
    telling = _TELLING_FIELDS | {"input": "/v1/embeddings" if embeds else "/v1/responses"}
    for name, url in telling.items():
        if name in envelope.body:
            return url
    raise Refusal(400, f"The row has no `url`, and its body has none of {', '.join(telling)}.", param="url")
