"""What a graph is made of. Every back end implements these ops, or says that it cannot."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ferrule.formats.tensor_types import TensorType
from ferrule.graph.expression import Expression

PAGE_TOKENS = 64


class Axis(Enum):
    """The leading axis of a tensor, the only one whose length changes from step to step."""

    ROWS = "rows"  # the rows of all running sequences, packed
    OUTPUTS = "outputs"  # those of them whose result is wanted


class Weight(Protocol):
    """A stored tensor, such as one of a GGUF file."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def type(self) -> TensorType: ...

    def raw(self) -> NDArray[np.uint8]:
        """[..., bytes a row]"""

    def release(self) -> None:
        """A back end has made its own copy, so the stored one need not stay in memory."""


@dataclass(frozen=True, eq=False)
class KeyValueCache:
    """Paged state: one attention layer's keys and values, in F16. A page number names a page of every cache."""

    heads: int
    key_width: int
    value_width: int

    @property
    def page_bytes(self) -> int:
        return 2 * PAGE_TOKENS * self.heads * (self.key_width + self.value_width)


@dataclass(frozen=True)
class Input:
    """Given at each step: float32, or int32 below `limit`."""

    name: str
    limit: int | None = None


@dataclass(frozen=True)
class Parameter:
    """A stored vector, or one number for all channels. It has no leading axis: it is the same for every row."""

    weight: Weight


@dataclass(frozen=True)
class Gather:
    """ids -> those rows of `weight`."""

    weight: Weight


@dataclass(frozen=True)
class Select:
    """x -> the rows of x whose result is wanted."""


@dataclass(frozen=True)
class View:
    """x -> each row of x in another shape."""


@dataclass(frozen=True)
class Map:
    expression: Expression


@dataclass(frozen=True)
class MatMul:
    """x [..., in] -> x @ weight.T [..., out]."""

    weight: Weight
    round_activations: bool  # whether x may be rounded to int8 when the weights are quantized


@dataclass(frozen=True)
class Norm:
    """x, gain -> x divided by the root mean square of its last axis, times gain."""

    epsilon: float


@dataclass(frozen=True)
class Rope:
    """x [heads, width] -> x with pair j of each head turned by position * frequencies[j].

    A pair is (2j, 2j + 1) if `interleaved`, else (j, j + len(frequencies)). Values past the pairs stay as they are.
    """

    frequencies: tuple[float, ...]
    interleaved: bool


@dataclass(frozen=True)
class Attention:
    """q [heads, key width], k [cache heads, key width], v [cache heads, value width] -> [heads, value width].

    Stores k and v, then attends to each sequence's positions so far. Neighbouring heads share a cache head.
    """

    cache: KeyValueCache
    scale: float


Op = Input | Parameter | Gather | Select | View | Map | MatMul | Norm | Rope | Attention
