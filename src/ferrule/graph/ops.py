"""What a graph is made of. Every back end implements these ops, or says that it cannot."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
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


class Store(Enum):
    """The kinds of state. Each comes in numbered pieces of one size, and a number names a piece of every layer."""

    PAGES = "pages"  # keys and values
    WINDOW_PAGES = "window pages"  # those of layers that forget what lies behind a window
    SLOTS = "slots"  # what convolutions and recurrences keep of one sequence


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
    """One attention layer's keys and values, and which of them a query sees."""

    heads: int
    key_width: int
    value_width: int
    type: TensorType  # F16, F32, or Q8_0 as `entry_bytes` has it
    window: int | None  # how many positions up to a query's own, that one included; None for all
    causal: bool  # if not, a query sees as far ahead as back, and a run must hold its whole sequence

    @property
    def store(self) -> Store:
        return Store.WINDOW_PAGES if self.window and self.causal else Store.PAGES

    @property
    def page_bytes(self) -> int:
        return (
            PAGE_TOKENS * self.heads * sum(entry_bytes(self.type, each) for each in (self.key_width, self.value_width))
        )


def entry_bytes(kind: TensorType, width: int) -> int:
    """Of one key or value. In Q8_0, each block has its scale in float32, and the last one may be short."""
    return width + 4 * -(-width // kind.block_size) if kind.quantized else width * kind.block_bytes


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
class Pool:
    """x -> the mean of each run's rows, or its first. A run must hold its whole sequence, and want one result."""

    first: bool


@dataclass(frozen=True)
class Slice:
    """x -> part of its last axis, from `start` on."""

    start: int


@dataclass(frozen=True)
class View:
    """x -> each row of x in another shape."""


@dataclass(frozen=True)
class Map:
    """Inputs have the shape of the first, or its last axis alone, or its shape with a last axis of 1."""

    expression: Expression


@dataclass(frozen=True)
class Product:
    weight: Weight
    round_activations: bool  # whether x may be rounded: to int8 for quantized weights, and to BF16 for those in BF16


@dataclass(frozen=True)
class MatMul(Product):
    """x [..., in] -> x @ weight.T [..., out]."""


@dataclass(frozen=True)
class TopK:
    """scores [experts] -> the ids [chosen] of the greatest, in falling order. Of equal ones, the first wins."""


@dataclass(frozen=True)
class ExpertMatMul(Product):
    """x [in] or [chosen, in], ids [chosen] -> [chosen, out]. The weight is [experts, out, in]."""


@dataclass(frozen=True)
class Mix:
    """y [chosen, width], scores [experts], ids [chosen] -> y weighted by the softmax of the chosen scores, summed."""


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
    gain: float = 1.0  # of the pairs
    growth: float = 0.0  # of the gain, with the logarithm of the number of periods begun
    period: int = 1
    long_frequencies: tuple[float, ...] = ()  # for runs that are `long`, which those of sequences over `long_after` are
    long_after: int = 0

    def turns(self, positions: NDArray[np.int64], long: NDArray[np.bool_] | bool) -> NDArray[np.complex128]:
        """[row, pair]: what each pair is multiplied by. In float64, a position in the millions is still exact."""
        gain = self.gain * (1 + self.growth * np.log1p(positions // self.period)[:, None]) if self.growth else self.gain
        return np.multiply(gain, np.exp(positions[:, None] * self._speeds[long * 1]))

    def turned(self, x: NDArray[np.float32], turns: NDArray[np.complex128]) -> NDArray[np.float32]:
        """[row, head, width], with each pair multiplied by its turn."""
        count, result = len(self.frequencies), x.copy()
        first, second = (
            slice(i, 2 * count, 2) if self.interleaved else slice(i * count, (i + 1) * count) for i in (0, 1)
        )
        pairs = (x[..., first] + 1j * x[..., second]) * turns[:, None]
        result[..., first], result[..., second] = pairs.real, pairs.imag
        return result

    @cached_property
    def _speeds(self) -> NDArray[np.complex128]:
        return 1j * np.array([self.frequencies, self.long_frequencies or self.frequencies])


@dataclass(frozen=True)
class CacheWrite:
    """k [heads, key width], v [heads, value width] -> nothing but the right to attend to them."""

    cache: KeyValueCache


@dataclass(frozen=True)
class Attention:
    """q [heads, key width], a CacheWrite, and perhaps sinks [heads] -> [heads, value width].

    Neighbouring heads share a cache head. A sink is the score of a position that has no value.
    """

    cache: KeyValueCache
    scale: float


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """q and k [key heads, key width], v [heads, value width], decay and rate [heads] -> [heads, value width].

    Each head keeps a matrix S [key width, value width] as slot state. Head h uses the key head h % key heads.
    For each row in turn: S *= decay; S += outer(k, (v - k @ S) * rate); the result is q @ S.
    """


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
# These keep no state, and a row of their result needs no other row of their inputs.
RowOp = Gather | Slice | View | Map | MatMul | TopK | ExpertMatMul | Mix | Norm | Rope | Attention
Op = Input | Parameter | Select | Pool | RowOp | CacheWrite | DeltaRule | SignalOp
