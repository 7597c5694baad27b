"""What OpenAI's ways of asking for text have in common, with the fields that llama-server and vLLM add."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ferrule.base.errors import Error
from ferrule.runtime.replies import Reply, Usage
from ferrule.server.answers import Answer, Ask, answering
from ferrule.server.conversations import ANY_OBJECT
from ferrule.server.service import Service
from ferrule.server.settings import MOST_CHOICES
from ferrule.server.shapes import Duration, Many, Neutral, Object, Shape, Texts
from ferrule.server.transport import Json, event

DEFAULTS = {"temperature": 1}
DONE = b"data: [DONE]\n\n"
BOOKKEEPING = {"user", "safety_identifier", "service_tier", "client_metadata"}
BOOKKEEPING |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


# llama-server bans a token with `false`, which must not be taken for 0.
_Bias = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(lambda by: -math.inf if by is False else by)]


class _Schema(Shape):
    HARMLESS = {"name", "description", "strict"}  # a schema is always enforced

    schema_: Object | None = Field(None, alias="schema")


class Format(_Schema):
    """A chat has its schema within `json_schema`. Responses, and llama-server's clients, have it beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def options(self) -> Object:
        schema = (self.json_schema or self).schema_
        if schema is None and self.type == "json_schema":
            raise Error("A format of the type json_schema needs a `schema`.")
        return {"schema": ANY_OBJECT if schema is None and self.type == "json_object" else schema}


class _StreamOptions(Shape):
    HARMLESS = {"include_obfuscation"}

    include_usage: bool = False


class Generating(Shape):
    HARMLESS = {*BOOKKEEPING, "metadata", "store", "cache_prompt", "id_slot", "timings_per_token", "num_ctx"}
    HARMLESS |= {"mirostat_tau", "mirostat_eta"}
    NEUTRAL: ClassVar[Neutral] = {
        "typical_p": (1,),
        "tfs_z": (1,),
        "mirostat": (0,),
        "best_of": (1,),
        "top_a": (0,),
        "min_tokens": (0,),
    }

    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repeat_penalty: float = 1
    repetition_penalty: float = 1
    repeat_last_n: int = 64
    logit_bias: dict[int, _Bias] | Many[tuple[int, _Bias]] = {}
    seed: int | None = None
    stop: Texts = []
    ignore_eos: bool = False
    speculate: bool = True
    response_format: Format | None = None
    json_schema: Object | None = None
    regex: str = ""
    grammar: str = ""
    truncate: bool = False
    keep_alive: Duration | None = None

    def options(self) -> Object:
        options = self.given("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed")
        options |= self.given("repeat_penalty", "repeat_last_n", "ignore_eos", "speculate", "truncate")
        if limits := self.given("max_completion_tokens", "max_tokens", "n_predict"):
            options["max_tokens"] = next(iter(limits.values()))
        if self.seed and self.seed < -1:  # OpenAI's are signed, and -1 is llama-server's "random"
            options["seed"] = self.seed % (1 << 64)
        if self.given("top_k"):
            options["top_k"] = max(self.top_k, 0)  # -1 is vLLM's "no limit"
        if self.given("repetition_penalty"):  # vLLM's, which looks all the way back
            options = {"repeat_penalty": self.repetition_penalty, "repeat_last_n": -1} | options
        if stops := [text for text in self.stop if text]:
            options["stop"] = stops
        options["logit_bias"] = dict(self.logit_bias) or None
        if self.response_format and self.json_schema is not None:
            raise Error("Give either `response_format` or `json_schema`.")
        options |= self.response_format.options() if self.response_format else {"schema": self.json_schema}
        return options | {"regex": self.regex or None, "grammar": self.grammar or None}


def heading(answer: Answer, prefix: str, kind: str) -> Object:
    return {"id": f"{prefix}-{answer.id}", "object": kind, "created": answer.created, "model": answer.model}


def usage_of(usages: Sequence[Usage], n: int) -> Object:
    """A prompt counts once, however many replies it has."""
    firsts = usages[::n]
    prompt, completion = sum(each.prompt_tokens for each in firsts), sum(each.completion_tokens for each in usages)
    details = {"cached_tokens": sum(each.cached_tokens for each in firsts)}
    if truncated := sum(each.truncated_tokens for each in firsts):
        details["truncated_tokens"] = truncated
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": details,
        "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in usages)},
    }


async def whole_answer(
    service: Service, ask: Ask, prefix: str, kind: str, choice: Callable[[Answer, int, Reply], Object]
) -> Json:
    async with answering(service, ask) as answer:
        replies = await answer.replies()
    head = heading(answer, prefix, kind) | {"usage": usage_of([each.usage for each in replies], ask.n)}
    return await Json.built(lambda: head | {"choices": [choice(answer, *each) for each in enumerate(replies)]})


def ending(body: Generating, head: Object, usages: dict[int, Usage]) -> bytes:
    """Of a stream. A truncated prompt is reported even to a client that did not ask for the usage."""
    if not body.stream_options.include_usage and not any(each.truncated_tokens for each in usages.values()):
        return DONE
    return event(head | {"choices": [], "usage": usage_of([usages[index] for index in sorted(usages)], body.n)}) + DONE
