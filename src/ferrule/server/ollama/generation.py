"""/api/chat and /api/generate."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from fastapi import Response
from starlette.concurrency import run_in_threadpool

from ferrule.api.llm import LLM
from ferrule.runtime.replies import Piece, Reply
from ferrule.server.answers import Answer, Ask, answering
from ferrule.server.conversations import arguments_of, logprob_entry
from ferrule.server.descriptions import has_template
from ferrule.server.ollama.requests import Chat, Generate, Generating, packed
from ferrule.server.service import Served, Service
from ferrule.server.shapes import Object
from ferrule.server.transport import Chunks, Json, Lines, line, new_router

router = new_router()
Wording = Callable[[Piece | Reply, Reply | None], Object]  # from a part, and with the last the whole reply


@router.post("/chat")
async def chat(body: Chat, service: Served) -> Response:
    def wording(part: Piece | Reply, whole: Reply | None) -> Object:
        message = {"role": "assistant", "content": part.text} | _thinking(part)
        return {"message": message | (_calls(whole) if whole else {})}

    if not body.messages:
        return await _load_or_unload(service, body, {"message": {"role": "assistant", "content": ""}})
    return await _answer(service, body, body.ask(), wording)


@router.post("/generate")
async def generate(body: Generate, service: Served) -> Response:
    def wording(part: Piece | Reply, whole: Reply | None) -> Object:
        words = {"response": part.text} | _thinking(part)
        if whole and not isinstance(ask.prompts[0], str):
            words["context"] = packed([*body.messages(), whole.message])
        return words

    if not body.prompt:
        return await _load_or_unload(service, body, {"response": ""})
    model = await service.find(body.model)
    ask = body.ask(await run_in_threadpool(has_template, model))
    return await _answer(service, body, ask, wording)


async def _load_or_unload(service: Service, body: Generating, words: Object) -> Response:
    model = await service.find(body.model)
    if body.keep_alive == 0:
        service.residents.unload(model)
    else:
        async with service.use(model, LLM, body.keep_alive):
            pass
    ending = {"done": True, "done_reason": "unload" if body.keep_alive == 0 else "load"}
    return Response(line(_heading(body.model) | words | ending), media_type=Json.media_type)


async def _answer(service: Service, body: Generating, ask: Ask, wording: Wording) -> Response:
    started = time.perf_counter()

    def said(answer: Answer, part: Piece | Reply, whole: Reply | None = None) -> Object:
        words = _heading(answer.model) | wording(part, whole) | {"done": whole is not None}
        if part.logprobs:
            words["logprobs"] = list(map(logprob_entry, part.logprobs))
        return words | _figures(answer, whole, started) if whole else words

    async def chunks() -> Chunks:
        async with answering(service, ask, stream=True) as answer:
            yield b""
            pieces = []
            async for _, piece in answer:
                pieces.append(piece)
                if piece.text or piece.reasoning or piece.logprobs:
                    yield line(said(answer, piece))
        # Clients take calls from a line before the last, and expect no more text in that.
        reply, nothing = Reply.of(pieces), Piece("", [])
        if reply.tool_calls:
            yield line(_heading(answer.model) | wording(nothing, reply) | {"done": False})
        yield line(said(answer, nothing, replace(reply, tool_calls=[])))

    if body.stream:
        return Lines(chunks())
    async with answering(service, ask) as answer:
        (reply,) = await answer.replies()
    return await Json.built(lambda: said(answer, reply, reply))


def _heading(model: str) -> Object:
    return {"model": model, "created_at": datetime.now(UTC)}


def _thinking(part: Piece | Reply) -> Object:
    return {"thinking": part.reasoning} if part.reasoning else {}


def _calls(reply: Reply) -> Object:
    """Arguments are objects here, so a call that the token limit cut off cannot be given."""
    calls = []
    for index, call in enumerate(reply.tool_calls):
        if (arguments := arguments_of(call.name, call.arguments, reply.finish_reason)) is not None:
            calls.append({"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}})
    return {"tool_calls": calls} if calls else {}


def _figures(answer: Answer, reply: Reply, started: float) -> Object:
    usage = reply.usage
    seconds = {"total": time.perf_counter() - started, "load": answer.load_seconds}
    seconds |= {"prompt_eval": usage.prompt_seconds, "eval": usage.completion_seconds}
    figures: Object = {"done_reason": "length" if reply.finish_reason == "length" else "stop"}
    figures |= {"prompt_eval_count": usage.prompt_tokens, "eval_count": usage.completion_tokens}
    figures |= {f"{name}_duration": max(round(each * 1e9), 1) for name, each in seconds.items()}
    return figures | ({"truncated_tokens": usage.truncated_tokens} if usage.truncated_tokens else {})
