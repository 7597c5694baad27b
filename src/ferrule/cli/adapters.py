"""Adapters, as options name them."""

import re
from pathlib import Path

from ferrule.base.errors import Error
from ferrule.convert.adapters import ControlVector, LoRA


def named_adapters(loras: list[str], vectors: list[str], layers: str | None) -> list[LoRA | ControlVector]:
    chosen = None
    if layers is not None:
        if not vectors or not (ends := re.fullmatch(r"(?a) *(\d{1,9})(?: *- *(\d{1,9}))? *", layers)):
            raise Error("--control-layers takes a range such as 10-20, and needs --control-vector.")
        chosen = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
    return [*(LoRA(*_scaled(each)) for each in loras), *(ControlVector(*_scaled(each), chosen) for each in vectors)]


def _scaled(text: str) -> tuple[str, float]:
    path, equals, scale = text.rpartition("=")
    if not equals or Path(text).exists():
        return text, 1.0
    try:
        return path, float(scale)
    except ValueError:
        raise Error(f"There is no adapter at {text}, and {scale!r} is not a scale, as in style.gguf=0.5.") from None
