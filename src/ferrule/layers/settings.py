"""A model's metadata, checked as it is read."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ferrule.base.errors import Error
from ferrule.layers.weights import ModelFile

MOST_LAYERS = 1024


@dataclass(frozen=True)
class Settings:
    """The metadata under some prefix."""

    file: ModelFile
    prefix: str

    def key(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self.file.metadata

    def value(self, name: str, kind: type, default: Any = None) -> Any:
        """It must be there, unless there is a default."""
        return self.file.value(self.key(name), kind, *([] if default is None else [default]))

    def count(self, name: str, default: int | None = None, *, most: int = 1 << 24) -> int:
        return int(self._positive(name, int, default, most))

    def number(self, name: str, default: float | None = None) -> float:
        return self._positive(name, float, default, math.ldexp(1, 127))

    def numbers(self, name: str, default: list[int] | None = None) -> list[Any]:
        """A list of numbers that are not negative."""
        values = np.asarray(self.file.metadata.get(self.key(name), default))
        if values.ndim != 1 or values.dtype.kind not in "iuf" or not ((values >= 0) & (values < 1 << 24)).all():
            raise self.refuse(f"{self.key(name)} must be a list of numbers from 0 to {1 << 24:,}")
        return values.tolist()

    def counts(self, name: str, default: list[int] | None = None) -> list[int]:
        if not (values := self.numbers(name, default)) or not all(type(each) is int and each for each in values):
            raise self.refuse(f"{self.key(name)} must be a list of whole numbers above 0")
        return values

    def flag(self, name: str, default: bool) -> bool:
        return self.value(name, bool, default)

    def word(self, name: str, default: str) -> str:
        return self.value(name, str, default)

    def require(self, name: str, neutral: float | str) -> None:
        """Refuse a setting that would change the results and that no layer applies."""
        if (value := self.value(name, type(neutral), neutral)) != neutral:
            raise self.refuse(f"it sets {self.key(name)} to {value}, which is not supported")

    def refuse(self, reason: str) -> Error:
        return Error(f"{self.file.path} cannot run: {reason}.")

    def _positive(self, name: str, kind: type[float], default: float | None, most: float) -> float:
        key, value = self.key(name), self.value(name, kind, default)
        if not 0 < value <= most:
            raise self.refuse(f"{key} is {value}, but must be above 0 and at most {most:,.0f}")
        return value


@dataclass(frozen=True)
class ModelSettings(Settings):
    """Those of a language model, or of one of its layers. A key may hold an array with a value for each layer."""

    vocabulary: int
    context: int  # as the model is loaded, which is not always what it was trained for
    layer: int = 0

    def at(self, layer: int) -> ModelSettings:
        return replace(self, layer=layer)

    def value(self, name: str, kind: type, default: Any = None) -> Any:
        if not isinstance(values := self.file.metadata.get(self.key(name)), np.ndarray):
            return super().value(name, kind, default)
        if self.layer >= len(values) or values.dtype.kind not in {bool: "biu", int: "iu", float: "iuf"}.get(kind, ""):
            raise self.refuse(f"{self.key(name)} must give a value of type {kind.__name__} for each layer")
        return kind(values[self.layer])

    def marked(self, name: str, period: int) -> bool:
        """Whether the array `name` marks this layer. Without it, all are marked but the last of each period, if any."""
        if isinstance(self.file.metadata.get(self.key(name)), np.ndarray):
            return self.flag(name, False)
        period = self.value(name, int, period)
        return period == 0 or (self.layer + 1) % period != 0

    @property
    def width(self) -> int:
        return self.count("embedding_length")

    @property
    def stored_layers(self) -> int:
        return self.count("block_count", most=MOST_LAYERS)

    @property
    def layers(self) -> int:
        """Any others guess at later tokens, and have no part in the logits."""
        if not 0 <= (guessing := self.value("nextn_predict_layers", int, 0)) < self.stored_layers:
            raise self.refuse(f"{guessing} of its {self.stored_layers} layers are only for guessing ahead")
        return self.stored_layers - guessing

    @property
    def epsilon(self) -> float:
        centred = "attention.layer_norm_epsilon" in self and "attention.layer_norm_rms_epsilon" not in self
        return self.number("attention.layer_norm_epsilon" if centred else "attention.layer_norm_rms_epsilon")
