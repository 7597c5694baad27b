"""/v1/messages, and the count of its tokens."""

import base64
from collections.abc import Iterator

from fastapi import Response

from ferrule.runtime.replies import Piece
from ferrule.server.answers import Answer, answering, count_tokens
from ferrule.server.anthropic.request import SIGNATURE, Counting, MessageRequest
from ferrule.server.blocks import Block, Blocks
from ferrule.server.conversations import arguments_of
from ferrule.server.service import Served, Service
from ferrule.server.shapes import Object
from ferrule.server.transport import Chunks, Events, Json, event, new_router

router = new_router()
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@router.post("/messages")
async def create_message(body: MessageRequest, service: Served) -> Response:
    if body.stream:
        return Events(_chunks(service, body))
    async with answering(service, body.ask()) as answer:
        pieces = [piece async for _, piece in answer]
    blocks, last = Blocks(), pieces[-1]
    closed = [block for piece in pieces for change, block in blocks.feed(piece) if change == "close"]
    content = [_content(body, block, last.finish_reason) for block in closed]
    return Json(_opening(answer) | {"content": content, "usage": _usage(last)} | _stop(body, last))


@router.post("/messages/count_tokens")
async def count_message_tokens(body: Counting, service: Served) -> Response:
    return Json({"input_tokens": await count_tokens(service, body.ask())})


async def _chunks(service: Service, body: MessageRequest) -> Chunks:
    async with answering(service, body.ask(), stream=True) as answer:
        yield event({"type": "message_start", "message": _opening(answer)})
        blocks = Blocks()
        async for _, piece in answer:
            yield b"".join(map(event, _events(body, blocks, piece)))


def _events(body: MessageRequest, blocks: Blocks, piece: Piece) -> Iterator[Object]:
    for change, block in blocks.feed(piece):
        delta, thought = {"type": "content_block_delta", "index": block.index}, block.kind == "reasoning"
        if change == "open":
            content = _content(body, block) | ({"signature": ""} if thought else {})
            yield {"type": "content_block_start", "index": block.index, "content_block": content}
        elif change == "close":
            if thought:
                yield delta | {"delta": {"type": "signature_delta", "signature": _content(body, block)["signature"]}}
            yield {"type": "content_block_stop", "index": block.index}
        elif not (thought and body.thinking.display == "omitted"):
            kind, field = _DELTAS[block.kind]
            yield delta | {"delta": {"type": kind, field: block.fragments[-1]}}
    if piece.finish_reason:
        yield {"type": "message_delta", "delta": _stop(body, piece), "usage": _usage(piece)}
        yield {"type": "message_stop"}


def _opening(answer: Answer) -> Object:
    head = {"id": f"msg_{answer.id}", "type": "message", "role": "assistant", "model": answer.model, "content": []}
    usage = {"input_tokens": len(answer.prompt_ids[0]), "output_tokens": 0}
    return head | {"stop_reason": None, "stop_sequence": None, "usage": usage}


def _content(body: MessageRequest, block: Block, finish_reason: str | None = "length") -> Object:
    """By default, the block may be unfinished."""
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "call":
        arguments = arguments_of(block.name, block.text, finish_reason) or {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    shown, hidden = ("", block.text) if body.thinking.display == "omitted" else (block.text, "")
    return {"type": "thinking", "thinking": shown, "signature": SIGNATURE + base64.b64encode(hidden.encode()).decode()}


def _stop(body: MessageRequest, last: Piece) -> Object:
    assert last.usage
    if last.stop_string in body.stop_sequences:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    cut = "max_tokens" if last.usage.completion_tokens >= body.max_tokens else "model_context_window_exceeded"
    reason = {"length": cut, "tool_calls": "tool_use"}.get(last.finish_reason or "", "end_turn")
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(last: Piece) -> Object:
    """Here the prompt is the sum of its counts."""
    usage = last.usage
    assert usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
