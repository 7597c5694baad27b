"""What `ferrule serve` is told, and the limits that it keeps."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.base.errors import Error
from ferrule.convert.adapters import Adapter
from ferrule.runtime.engine import IDLE_TOKENS

MOST_BODY_BYTES = 32 << 20
# In a body, as bounds on its objects and lists, its keys and its values. While they are parsed, no other thread runs.
MOST_SIGNS = {"opening brackets": (b"{[", 1 << 18), "colons": (b":", 1 << 19), "commas": (b",", 1 << 22)}
MOST_CHOICES = 128  # prompts times `n`
MOST_TEXTS = 2048  # to embed or rerank
MOST_ALTERNATIVES = 20  # that come with a token's log-probability
MOST_PROMPT_LOGPROBS = 1 << 21  # alternatives included
MOST_AUDIO_SAMPLES = 1 << 25  # over all channels, in a request or in one message of a stream: 23 minutes at 24 kHz
MOST_STORED_BYTES = 64 << 20  # of responses, for `previous_response_id`
SILENT_SECONDS = 60  # after which a client that has stopped sending is dropped
DRAIN_SECONDS = 120

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"(\d{{1,20}}(?:\.\d{{0,20}})?|\.\d{{1,20}})({'|'.join(_UNITS)})"
_CENTURY = 100 * 365 * 86400


@dataclass(frozen=True)
class Settings:
    models: Sequence[str] = ()
    aliases: Sequence[str] = ()  # of the first model
    host: str = "127.0.0.1"
    port: int = 11434
    api_key: str | None = None
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    parallel: int = 64
    max_queue: int = 512
    max_loaded: int | None = None
    keep_alive: float | None = None  # by default, five minutes, and for ever for `models`
    device: str = "auto"
    threads: int | None = None
    context: int | None = None
    cache_type: str | None = None
    draft: str | None = None  # for the first model
    adapters: Sequence[Adapter] = ()  # likewise
    idle_tokens: int = IDLE_TOKENS
    replicated: bool = False  # as one of several servers, whose stores may differ, it has only `models`
    verbose: bool = False


def duration(value: object) -> float:
    """Seconds, from a number or a text such as 1h30m. A negative one means for ever."""
    text, seconds = str(value).strip().lower(), math.nan
    if re.fullmatch(rf"[-+]?({_TERM}){{1,8}}", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_TERM, text))
        seconds *= -1 if text.startswith("-") else 1
    with contextlib.suppress(ValueError):
        seconds = float(text)
    if math.isnan(seconds):
        raise Error(f"{value!r:.40} is not a duration. Write seconds, or 30s, 10m, 1h30m, or -1 for no limit.")
    return seconds if 0 <= seconds < _CENTURY else math.inf
