"""Residual vector quantization: each codebook approximates what those before it left over."""

from dataclasses import dataclass

from ferrule.graph.nodes import Graph
from ferrule.graph.ops import Weight
from ferrule.layers.basic import linear
from ferrule.layers.chain import signal
from ferrule.layers.weights import Weights


@dataclass(frozen=True)
class Space:
    """A narrower space that codebooks work in."""

    enter: Graph | None  # none in a codec that only decodes
    leave: Graph

    @staticmethod
    def of(weights: Weights, outer: int, inner: int) -> "Space":
        return Space(
            Graph(linear(weights, "in", signal(1, outer), inner)),
            Graph(linear(weights, "out", signal(1, inner), outer)),
        )


@dataclass(frozen=True, eq=False)
class Codebook:
    entries: Weight  # [entry, width]
    space: Space | None = None  # in one of its own, it chooses the entry nearest in direction, not in distance
    stride: int = 1  # so many frames share a code, which is repeated for each


@dataclass(frozen=True)
class Quantizer:
    codebooks: list[Codebook]
    space: Space | None = None


def plain_codebooks(weights: Weights, count: int, size: int, width: int) -> list[Codebook]:
    names = (f"{index}.entries" for index in range(count))
    return [Codebook(weights.matrix(name, weights.tensor(name, size, width))) for name in names]


def projected_codebooks(weights: Weights, strides: list[int], size: int, outer: int, inner: int) -> list[Codebook]:
    parts = ((weights.within(f"{index}"), stride) for index, stride in enumerate(strides))
    return [Codebook(own.tensor("entries", size, inner), Space.of(own, outer, inner), stride) for own, stride in parts]
