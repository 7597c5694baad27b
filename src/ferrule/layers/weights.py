"""Binding a model's layers to the tensors and settings of its file."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.formats.decode import dequantize
from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Weight


class ModelFile(Protocol):
    """A GGUF file, or a checkpoint that is about to become one."""

    @property
    def path(self) -> Path: ...

    @property
    def metadata(self) -> Mapping[str, Any]: ...

    @property
    def tensors(self) -> Mapping[str, Weight]: ...

    @property
    def value(self) -> Callable[..., Any]:
        """As `gguf.Keys.value`."""


@dataclass(frozen=True)
class Weights:
    """A file's tensors under some prefix. Each is checked against the shape that the model expects of it."""

    file: ModelFile
    round_activations: bool
    prefix: str = ""
    matrices: dict[str, Weight] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    def within(self, prefix: str) -> Weights:
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.file.tensors

    def find(self, name: str) -> Weight:
        """In whatever shape it has."""
        name = self.prefix + name
        if name not in self.file.tensors:
            raise Error(f"{self.file.path} lacks the tensor {name}, which its architecture needs.")
        self._used.add(name)
        return self.file.tensors[name]

    def tensor(self, name: str, *shape: int) -> Weight:
        if (tensor := self.find(name)).shape != shape:
            raise self.misfit(name, f"the metadata calls for {shape}")
        return tensor

    def misfit(self, name: str, expectation: str) -> Error:
        return Error(f"{self.file.path}: {self.prefix}{name} has shape {self.find(name).shape}, but {expectation}.")

    def count(self, name: str, unit: int = 1) -> int:
        """How many times a tensor holds `unit` numbers."""
        times, rest = divmod(math.prod(self.find(name).shape), unit)
        if rest or not times:
            raise self.misfit(name, f"the layers around it call for a multiple of {unit} numbers")
        return times

    def layers(self, name: str) -> range:
        """The numbers from 0 up that, in place of {}, name a tensor."""
        return range(next(index for index in itertools.count() if name.format(index) not in self))

    def vector(self, name: str, width: int) -> Tensor:
        return build.parameter(self.tensor(name, width), width)

    def values(self, name: str, *shape: int) -> NDArray[np.float32]:
        tensor = self.tensor(name, *shape)
        return dequantize(tensor.raw(), tensor.type)

    def matrix(self, name: str, weight: Weight) -> Weight:
        """Record the form in which a tensor is multiplied, which is the form that it is converted to."""
        self.matrices[self.prefix + name] = weight
        return weight

    def check_all_used(self) -> None:
        """A tensor that no layer reads is part of some model that this is not."""
        if unused := [name for name in self.file.tensors if name not in self._used]:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise Error(f"{self.file.path} is a variant that Ferrule cannot run: no layer uses {unused[0]}{more}.")


@dataclass(frozen=True)
class Settings:
    """The metadata under some prefix."""

    file: ModelFile
    prefix: str

    def key(self, name: str) -> str:
        return f"{self.prefix}.{name}"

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
        return self.file.value(self.key(name), bool, default)

    def word(self, name: str, default: str) -> str:
        return self.file.value(self.key(name), str, default)

    def require(self, name: str, neutral: float) -> None:
        """Refuse a setting that would change the results and that no layer applies."""
        if (value := self.file.value(self.key(name), type(neutral), neutral)) != neutral:
            raise self.refuse(f"it sets {self.key(name)} to {value}, which is not supported")

    def refuse(self, reason: str) -> Error:
        return Error(f"{self.file.path} cannot run: {reason}.")

    def _positive(self, name: str, kind: type[float], default: float | None, most: float) -> float:
        key = self.key(name)
        value = self.file.value(key, kind) if default is None else self.file.value(key, kind, default)
        if not 0 < value <= most:
            raise self.refuse(f"{key} is {value}, but must be above 0 and at most {most:,.0f}")
        return value
