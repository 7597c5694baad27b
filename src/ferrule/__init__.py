"""Ferrule converts and runs GGUF models. Names load when first used, so that a command pays only for its own."""

import importlib
from typing import TYPE_CHECKING, Any

from ferrule.base.errors import Error
from ferrule.base.version import __version__

if TYPE_CHECKING:
    from ferrule import gguf
    from ferrule.api.codec import Codec
    from ferrule.api.llm import LLM
    from ferrule.api.prompts import PromptTooLong
    from ferrule.api.request import Request
    from ferrule.audio.codes import Codes
    from ferrule.convert.adapters import ControlVector, LoRA
    from ferrule.formats.decode import dequantize
    from ferrule.formats.encode import quantize
    from ferrule.runtime.replies import Logprob, Piece, Reply, ToolCall, Usage
    from ferrule.text.tools import ToolCallDelta

__all__ = [
    "LLM",
    "Codec",
    "Codes",
    "ControlVector",
    "Error",
    "LoRA",
    "Logprob",
    "Piece",
    "PromptTooLong",
    "Reply",
    "Request",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "__version__",
    "dequantize",
    "gguf",
    "quantize",
]

_HOMES = {
    "LLM": "api.llm",
    "Codec": "api.codec",
    "Codes": "audio.codes",
    "ControlVector": "convert.adapters",
    "LoRA": "convert.adapters",
    "Logprob": "runtime.replies",
    "Piece": "runtime.replies",
    "PromptTooLong": "api.prompts",
    "Reply": "runtime.replies",
    "Request": "api.request",
    "ToolCall": "runtime.replies",
    "ToolCallDelta": "text.tools",
    "Usage": "runtime.replies",
    "dequantize": "formats.decode",
    "quantize": "formats.encode",
}


def __getattr__(name: str) -> Any:
    if name == "gguf":
        return importlib.import_module("ferrule.gguf")
    if name not in _HOMES:
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ferrule.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
