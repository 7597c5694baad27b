"""Binding a model's layers to the tensors of its file."""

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
from ferrule.layers.adapters import Adapters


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
    adapters: Adapters = field(default_factory=Adapters)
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

    def ignore(self, *prefixes: str) -> None:
        """Any tensors whose names start so have no part in the result."""
        starts = tuple(self.prefix + each for each in prefixes)
        self._used.update(name for name in self.file.tensors if name.startswith(starts))
        self.adapters.ignore(starts)

    def check_all_used(self) -> None:
        """A tensor that no layer reads is part of some model that this is not."""
        if unused := [name for name in self.file.tensors if name not in self._used]:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise Error(f"{self.file.path} is a variant that Ferrule cannot run: no layer uses {unused[0]}{more}.")
        self.adapters.check_all_used()
