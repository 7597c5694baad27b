"""Ferrule converts and runs GGUF models. Names load when first used, so that a command pays only for its own."""

import importlib
from typing import TYPE_CHECKING, Any

from ferrule.base.errors import Error
from ferrule.base.version import __version__

if TYPE_CHECKING:
    from ferrule import gguf
    from ferrule.api.codec import Codec
    from ferrule.api.llm import LLM
    from ferrule.audio.codes import Codes
    from ferrule.convert.adapters import ControlVector, LoRA
    from ferrule.formats.decode import dequantize
    from ferrule.formats.encode import quantize
    from ferrule.runtime.generation import Piece, Reply, Usage

__all__ = [
    "LLM",
    "Codec",
    "Codes",
    "ControlVector",
    "Error",
    "LoRA",
    "Piece",
    "Reply",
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
    "Piece": "runtime.generation",
    "Reply": "runtime.generation",
    "Usage": "runtime.generation",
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
