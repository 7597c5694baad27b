"""/v1/responses. An answer that is not streamed is the last event of one that is."""

import contextlib
import itertools
from collections.abc import AsyncGenerator, Iterator

from fastapi import Response

from ferrule.runtime.replies import Piece, Reply, Usage
from ferrule.server.answers import Answer, answering
from ferrule.server.blocks import Block, Blocks
from ferrule.server.conversations import logprob_entry
from ferrule.server.errors import as_refusal
from ferrule.server.openai.response_input import ResponseRequest
from ferrule.server.service import Served, Service
from ferrule.server.shapes import Object
from ferrule.server.transport import Chunks, Events, Json, event, new_router

router = new_router()
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


@router.post("/responses")
async def create_response(body: ResponseRequest, service: Served) -> Response:
    if body.stream:
        return Events(_chunks(service, body))
    async with contextlib.aclosing(_events(service, body)) as batches:
        async for batch in batches:
            last = batch
    return await Json.built(lambda: last[-1]["response"])


@router.get("/responses/{key}")
async def stored_response(key: str, service: Served) -> Response:
    return Response(await service.responses.response(key), media_type=Json.media_type)


@router.delete("/responses/{key}")
async def delete_response(key: str, service: Served) -> Response:
    await service.responses.delete(key)
    return Json({"id": key, "object": "response", "deleted": True})


async def _chunks(service: Service, body: ResponseRequest) -> Chunks:
    numbers = itertools.count()
    async with contextlib.aclosing(_events(service, body)) as batches:
        async for batch in batches:
            yield b"".join(event(each | {"sequence_number": next(numbers)}) for each in batch)


async def _events(service: Service, body: ResponseRequest) -> AsyncGenerator[list[Object], None]:
    earlier = await service.responses.conversation(body.previous_response_id) if body.previous_response_id else []
    messages, pieces = earlier + await body.messages(service.responses), []
    async with answering(service, body.ask(messages), stream=body.stream) as answer:
        writer = _Writer(body, answer)
        yield [{"type": f"response.{name}", "response": writer.response()} for name in ("created", "in_progress")]
        try:
            async for _, piece in answer:
                pieces.append(piece)
                yield list(writer.events(piece))
        except Exception as error:
            if not body.stream:
                raise
            failure = {"status": "failed", "error": {"code": "server_error", "message": str(as_refusal(error))}}
            yield [{"type": "response.failed", "response": writer.response() | failure}]
            return
    reply = Reply.of(pieces)
    response = writer.response() | {"status": "completed", "usage": _usage(reply.usage)}
    if reply.finish_reason == "length":
        response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    if body.store:
        await service.responses.add(response, [*messages, reply.message])
    yield [{"type": f"response.{response['status']}", "response": response}]


class _Writer:
    def __init__(self, body: ResponseRequest, answer: Answer) -> None:
        self._body, self._answer, self._blocks = body, answer, Blocks()
        self._output: list[Object] = []
        self._logprobs: list[Object] = []  # of the open block
        self._sent = 0  # of those

    def response(self) -> Object:
        answer, body = self._answer, self._body
        echoed = {"instructions", "previous_response_id", "store", "tools", "tool_choice", "parallel_tool_calls"}
        echoed |= {"max_output_tokens", "temperature", "top_p", "truncation", "reasoning", "metadata"}
        head = {"id": f"resp_{answer.id}", "object": "response", "created_at": answer.created, "model": answer.model}
        state = {"status": "in_progress", "error": None, "incomplete_details": None, "output": list(self._output)}
        return head | state | body.model_dump(include=echoed)

    def events(self, piece: Piece) -> Iterator[Object]:
        fresh = list(map(logprob_entry, piece.logprobs))
        for change, block in self._blocks.feed(piece):
            stream = f"response.{_STREAMS[block.kind]}"
            place: Object = {"item_id": self._id(block), "output_index": block.index}
            place |= {} if block.kind == "call" else {"content_index": 0}
            if change == "open":
                item: Object = self._item(block, "in_progress") | ({} if block.kind == "call" else {"content": []})
                yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
                if block.kind != "call":
                    yield {"type": "response.content_part.added", **place, "part": self._part(block) | {"logprobs": []}}
            elif change == "extend":
                delta = {"type": f"{stream}.delta", **place, "delta": block.fragments[-1]}
                if block.kind == "text":
                    self._logprobs += fresh
                    fresh = []
                    delta["logprobs"], self._sent = self._logprobs[self._sent :], len(self._logprobs)
                yield delta
            else:
                cut = piece.finish_reason == "length" and block is self._blocks[-1]
                yield from self._close(block, stream, place, "incomplete" if cut else "completed")
        if not piece.reasoning and not piece.tool_calls:  # tokens whose text is held back
            self._logprobs += fresh

    def _close(self, block: Block, stream: str, place: Object, status: str) -> Iterator[Object]:
        if block.kind == "call":
            yield {"type": f"{stream}.done", **place, "arguments": block.text}
        else:
            part = self._part(block)
            yield {"type": f"{stream}.done", **place, "text": block.text, "logprobs": part.get("logprobs", [])}
            yield {"type": "response.content_part.done", **place, "part": part}
        self._output.append(item := self._item(block, status))
        self._logprobs, self._sent = [], 0
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._answer.id}_{block.index}"

    def _part(self, block: Block) -> Object:
        part = {"type": _STREAMS[block.kind], "text": block.text}
        return part | {"annotations": [], "logprobs": self._logprobs} if block.kind == "text" else part

    def _item(self, block: Block, status: str) -> Object:
        item: Object = {"id": self._id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        item |= {"type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}
        namespace, function = self._body.functions.get(block.name, ("", None))
        return item | {"namespace": namespace, "name": function.name} if namespace and function else item


def _usage(usage: Usage) -> Object:
    truncated = {"truncated_tokens": usage.truncated_tokens} if usage.truncated_tokens else {}
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0} | truncated,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
