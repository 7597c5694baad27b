"""One direction of a codec: links that each take a flat signal from the one before, and cut it into their own rows."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ferrule.graph import build
from ferrule.graph.nodes import Graph, Tensor
from ferrule.graph.signals import surplus

SIGNAL = "signal"  # the name of a graph's input. Any other input is white noise.


@dataclass(frozen=True)
class Blocks:
    """A graph that treats each stretch of `rows` rows as a clip of its own."""

    graph: Graph
    rows: int


@dataclass(frozen=True)
class Chunks:
    """A graph that treats overlapping chunks of audio as clips of their own, each brought to one loudness.

    A frame's latents are followed by one more number, the scale of its chunk.
    """

    graph: Graph
    length: int  # in samples
    stride: int
    hop: int
    channels: int
    decodes: bool

    def frames(self, samples: int) -> list[int]:
        """Of each chunk of a clip."""
        return [-(-min(samples - start, self.length) // self.hop) for start in range(0, samples, self.stride)]


@dataclass(frozen=True)
class OnHost:
    """Work too light for a kernel, on rows [count, size]."""

    function: Callable[[NDArray[np.float32]], NDArray[np.float32]]
    size: int
    whole: bool = False  # it needs all the rows at once


Link = Graph | Blocks | Chunks | OnHost


def signal(steps: int, channels: int) -> Tensor:
    return build.floats(SIGNAL, steps, channels)


@dataclass
class Chain:
    """Each graph takes as many rows at a time as suit it: few where they are large, many where its weights are."""

    links: list[Link] = field(default_factory=list)

    def cut(self, x: Tensor, steps: int = 1) -> Tensor:
        """End a graph at `x`, and go on in another, whose rows have so many steps."""
        if surplus(x):  # which only the graph itself keeps count of
            return x
        self.links.append(Graph(x))
        return signal(steps, x.shape[-1])

    def end(self, x: Tensor, *then: Link) -> list[Link]:
        return [*self.links, Graph(x), *then]


class Uncut(Chain):
    """For layers that must all see the same clips."""

    def cut(self, x: Tensor, steps: int = 1) -> Tensor:
        return x
