"""How a reply is generated. Every value is checked here, before a request is queued."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, TypedDict

from ferrule.base.errors import Error, unknown_name


class OptionNames(TypedDict, total=False):
    """The keywords of `LLM.generate` and its relatives, for type checkers."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    repeat_last_n: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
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

    @staticmethod
    def of(given: Mapping[str, Any], vocabulary: int) -> Options:
        names = [field.name for field in fields(Options)]
        for name in given:
            if name not in names:
                raise unknown_name("option", name, names)
        options = Options(**given)
        for name, (kind, lowest, highest) in _RANGES.items():
            if (value := getattr(options, name)) is not None or name not in ("max_tokens", "seed"):
                check_number(name, value, kind, lowest, highest)
        if not isinstance(bias := {} if options.logit_bias is None else options.logit_bias, Mapping):
            raise Error("logit_bias must be a dict from token ids to numbers.")
        for token, amount in bias.items():
            check_number("A token id in logit_bias", token, Integral, 0, vocabulary - 1)
            if amount != -math.inf:
                check_number(f"logit_bias[{token}], unless it is -inf,", amount, Real, -1e6, 1e6)
        return options


_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 1e6),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repeat_penalty": (Real, 0.01, 100),
    "repeat_last_n": (Integral, -1, math.inf),
    "presence_penalty": (Real, -100, 100),
    "frequency_penalty": (Real, -100, 100),
    "seed": (Integral, 0, math.inf),
}


def check_number(name: str, value: Any, kind: type, lowest: float, highest: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not lowest <= value <= highest:  # type: ignore[operator]
        span = f"of at least {lowest}" if highest == math.inf else f"from {lowest:,.10g} to {highest:,.10g}"
        raise Error(f"{name} must be a {'whole ' if kind is Integral else ''}number {span}, not {value!r:.40}.")
