"""What a graph is made of. Every back end implements these ops, or says that it cannot."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Literal, Protocol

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
    """Paged state: one attention layer's keys and values. A page number names a page of every cache."""

    heads: int
    key_width: int
    value_width: int
    type: TensorType  # F16 or F32

    @property
    def page_bytes(self) -> int:
        return self.type.block_bytes * PAGE_TOKENS * self.heads * (self.key_width + self.value_width)


@dataclass(frozen=True)
class Input:
    """Given at each step: float32, or int32 below `limit`."""

    name: str
    limit: int | None = None


@dataclass(frozen=True)
class Parameter:
    """A stored vector, repeated to fill its width. It has no leading axis: it is the same for every row."""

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
class Product:
    weight: Weight
    round_activations: bool  # whether x may be rounded to int8 when the weights are quantized


@dataclass(frozen=True)
class MatMul(Product):
    """x [..., in] -> x @ weight.T [..., out]."""


@dataclass(frozen=True)
class Norm:
    """x, gain -> x divided by the root mean square of its last axis, times gain."""

    epsilon: float
    centred: bool  # whether the mean is subtracted first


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
    window: int | None  # how many positions a query sees, its own included; None for all
    causal: bool  # if not, a query sees later positions too, and a run must hold its whole sequence


# The remaining ops treat a sequence as one *signal*: its rows, each [steps, channels], joined end to end.

Edges = Literal["zeros", "repeat", "reflect"]


@dataclass(frozen=True, eq=False)
class Window:
    """The steps that each step of a convolution's result sees. A causal one keeps its last ones as slot state."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # the first window starts this many steps before the signal
    edges: Edges = "zeros"  # what lies outside the signal
    growth: int = 0  # how many steps the result's signal has beyond one for each stride

    @property
    def after(self) -> int:
        """How far a window reaches past its stride. Unless that is 0, a run must hold its whole signal."""
        return (self.taps - 1) * self.dilation + 1 - self.stride - self.before

    @property
    def history(self) -> int:
        return 0 if self.after else self.before


@dataclass(frozen=True)
class Convolve(Product):
    """x [steps, in] -> [steps / stride, out]. The weight is [out, taps * in]."""

    window: Window


@dataclass(frozen=True)
class Filter:
    """x [steps, channels], kernel -> [steps / stride, phases * channels]: each channel is convolved by itself.

    The kernel is a Parameter [tap, phase, channel], flattened.
    """

    window: Window


@dataclass(frozen=True)
class ClipNorm:
    """x -> x with each group of channels at mean 0 and variance 1, over the whole signal, which the run must hold."""

    groups: int
    epsilon: float


@dataclass(frozen=True, eq=False)
class Lstm:
    """x [steps, 4 * width] -> [steps, width], with its output and cell as slot state.

    x is the input's part of the input, forget, cell and output gates, and `weight` adds the last output's part.
    """

    weight: Weight


SignalOp = Convolve | Filter | ClipNorm | Lstm
Op = Input | Parameter | Gather | Select | View | Map | MatMul | Norm | Rope | Attention | SignalOp
