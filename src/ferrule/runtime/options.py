"""How a reply is generated. Every value is checked here, before a request is queued."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict, get_args

from ferrule.base.errors import Error, real_number, unknown_name, whole_number
from ferrule.text.renderer import Effort, Think

MOST_ALTERNATIVES = 100


class TemplateNames(TypedDict, total=False):
    """The keywords that shape a chat's prompt, for type checkers."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    think: Think
    continue_final_message: bool


class ExtraNames(TemplateNames, total=False):
    """The keywords of `LLM.generate` and its relatives: these and those below."""

    parallel_tool_calls: bool
    schema: Mapping[str, Any] | None
    regex: str | None
    grammar: str | None
    logprobs: int | None
    prompt_logprobs: bool
    truncate: bool
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    repeat_last_n: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None


class OptionNames(ExtraNames, total=False):
    max_tokens: int | None
    temperature: float
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    speculate: bool


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = 64  # None: until the model stops or the context is full
    temperature: float = 0  # 0: always the likeliest token
    top_k: int = 0  # 0: no limit
    top_p: float = 1
    min_p: float = 0
    repeat_penalty: float = 1
    repeat_last_n: int = 64  # how far back `repeat_penalty` looks, into the prompt too; -1: all the way
    presence_penalty: float = 0  # these two count the reply's tokens only
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    speculate: bool = True
    logprobs: int | None = None  # how many alternatives come with each token's log-probability
    prompt_logprobs: bool = False  # with as many alternatives
    truncate: bool = False  # drop the start of a prompt that is over the context
    schema: Mapping[str, Any] | None = None  # the answer keeps to a JSON Schema,
    regex: str | None = None  # or to a regular expression,
    grammar: str | None = None  # or to a grammar in GBNF
    # The rest are for chats only.
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | None = None  # "auto", which None means too; "none"; "required"; or a tool's name
    parallel_tool_calls: bool = True
    think: Think = None  # None: as the template has it
    continue_final_message: bool = False  # go on from the last message, an assistant's, instead of opening a turn

    @staticmethod
    def of(given: Mapping[str, Any], vocabulary: int) -> Options:
        checked: dict[str, Any] = {}
        for name, value in given.items():
            if name in ("max_tokens", "seed") and (value is None or (isinstance(value, int) and value == -1)):
                checked[name] = None  # -1 is how llama.cpp says it
            elif name == "logprobs" and value is not None:
                checked[name] = whole_number(name, value, 0, MOST_ALTERNATIVES)
            elif name == "think" and not (value is None or isinstance(value, bool) or value in get_args(Effort)):
                raise Error(f'think must be True, False, "low", "medium" or "high", not {value!r:.40}.')
            elif name in _LEAST_WHOLE:
                checked[name] = whole_number(name, value, _LEAST_WHOLE[name])
            elif name in _RANGES:
                checked[name] = real_number(name, value, *_RANGES[name])
            elif name in _SWITCHES and value not in (True, False):
                raise Error(f"{name} must be True or False, not {value!r:.40}.")
            elif name not in (names := [field.name for field in fields(Options)]):
                raise unknown_name("option", name, names)
            else:
                checked[name] = (
                    _checked_bias(value, vocabulary) if name == "logit_bias" and value is not None else value
                )
        return Options(**checked)


_SWITCHES = "ignore_eos", "speculate", "prompt_logprobs", "truncate", "parallel_tool_calls", "continue_final_message"
_LEAST_WHOLE = {"max_tokens": 0, "top_k": 0, "repeat_last_n": -1, "seed": 0}
_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}


def _checked_bias(bias: Any, vocabulary: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise Error("logit_bias must be a dict from token ids to numbers.")
    return {
        whole_number("A token id in logit_bias", token, 0, vocabulary - 1): (
            amount
            if amount == -math.inf
            else real_number(f"logit_bias[{token}], unless it is -inf,", amount, -1e6, 1e6)
        )
        for token, amount in bias.items()
    }
