"""A lowered graph: steps that read and write buffers, and become launches once a batch's sizes are known."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from ferrule.graph.batch import Batch
from ferrule.graph.nodes import Inputs
from ferrule.graph.ops import Axis, Weight
from ferrule.jit import Launch


class Sizes(NamedTuple):
    """All that the launches depend on. Batches of the same sizes share one schedule."""

    rows: int
    outputs: int
    runs: int
    tiles: int  # of attention
    output_tiles: int
    spans: int  # of the longest history, if each is an item of its own; else 0

    def length(self, axis: Axis | None) -> int:
        """The axis None is that of attention's partial results."""
        return self.rows * self.spans if axis is None else self.rows if axis is Axis.ROWS else self.outputs

    def tile_count(self, axis: Axis | None) -> int:
        return self.tiles if axis is Axis.ROWS else self.output_tiles


@dataclass(frozen=True, eq=False)
class Buffer:
    axis: Axis | None
    row_bytes: int


# Work that Python does before each pass: the contents of a buffer.
Feed: TypeAlias = Callable[[Batch, Inputs], NDArray[Any]]


@dataclass(frozen=True)
class Frame:
    sizes: Sizes
    threads: int
    addresses: Mapping[Buffer | Weight, int]  # a matrix's is that of its table of panels

    def __getitem__(self, place: Buffer | Weight) -> int:
        return self.addresses[place]

    def words(self, *arguments: Buffer | Weight | int) -> list[int]:
        return [each if isinstance(each, int) else self.addresses[each] for each in arguments]


@dataclass(frozen=True)
class Step:
    reads: Sequence[Buffer | Weight]
    writes: Sequence[Buffer]
    launch: Callable[[Frame], Launch]
