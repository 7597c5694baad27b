"""/v1/completions, which can also score a prompt."""

import codecs
from typing import Annotated, Any

from fastapi import Response
from pydantic import Field, StrictInt
from starlette.concurrency import run_in_threadpool

from ferrule.runtime.replies import Logprob, Piece, Reply, Usage
from ferrule.server.answers import Answer, Ask, answering
from ferrule.server.conversations import Alternatives
from ferrule.server.openai.common import DEFAULTS, Generating, ending, heading, whole_answer
from ferrule.server.service import Served, Service
from ferrule.server.shapes import Many, Object
from ferrule.server.transport import Chunks, Events, event, new_router

router = new_router()
_Ids = Many[StrictInt]


class Completion(Generating):
    NEUTRAL = {**Generating.NEUTRAL, "suffix": ("",)}

    prompt: str | Annotated[_Ids | Many[str] | Many[_Ids], Field(min_length=1)]
    echo: bool = False
    logprobs: Alternatives | None = None

    def ask(self) -> Ask:
        single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        prompts: Any = [self.prompt] if single else self.prompt
        scoring = {"logprobs": self.logprobs, "prompt_logprobs": self.echo and self.logprobs is not None}
        defaults = DEFAULTS | {"max_tokens": 16}
        return Ask(self.model, prompts, self.options() | scoring, defaults, None, self.n, self.keep_alive, self.echo)


class _Choice:
    """One reply, whole or piece by piece."""

    def __init__(self, body: Completion, answer: Answer, index: int) -> None:
        self._index, self._scored, self._offset = index, body.logprobs is not None, 0
        self._echo = answer.echoes[index // body.n] if body.echo else ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, made: Piece | Reply) -> Object:
        if made.prompt_logprobs:  # BOS, and a space that the tokenizer adds, come before the text
            self._offset = len(self._echo) - len(
                b"".join(e.bytes for e in made.prompt_logprobs).decode(errors="replace")
            )
        text, self._echo = self._echo + made.text, ""
        logprobs = self._table(made.prompt_logprobs + made.logprobs) if self._scored else None

        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": made.finish_reason}

    def _table(self, scored: list[Logprob]) -> Object:
        offsets = []
        for each in scored:
            offsets.append(max(self._offset, 0))
            self._offset += len(self._decoder.decode(each.bytes))
        return {
            "tokens": list(map(_spelled, scored)),
            "token_logprobs": [each.logprob for each in scored],
            "top_logprobs": [
                None if each.logprob is None else {_spelled(one): one.logprob for one in (*each.alternatives, each)}
                for each in scored
            ],
            "text_offset": offsets,
        }


def _spelled(token: Logprob) -> str:
    """Parts of characters are written as OpenAI writes them, or they would all be the same key."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


@router.post("/completions")
async def completion(body: Completion, service: Served) -> Response:
    def choice(answer: Answer, index: int, reply: Reply) -> Object:
        return _Choice(body, answer, index).of(reply)

    if body.stream:
        return Events(_chunks(service, body))
    return await whole_answer(service, body.ask(), "cmpl", "text_completion", choice)


async def _chunks(service: Service, body: Completion) -> Chunks:
    async with answering(service, body.ask(), stream=True) as answer:
        head, usages = heading(answer, "cmpl", "text_completion"), dict[int, Usage]()
        choices = [_Choice(body, answer, index) for index in range(len(answer.prompt_ids))]

        def chunk(index: int, piece: Piece) -> bytes:
            return event(head | {"choices": [choices[index].of(piece)]})

        yield b""
        async for index, piece in answer:
            if piece.usage:
                usages[index] = piece.usage
            yield await run_in_threadpool(chunk, index, piece) if piece.prompt_logprobs else chunk(index, piece)
        yield ending(body, head, usages)
