"""What the host gives a graph for a few rows of one sequence."""

import math
from dataclasses import dataclass

import numpy as np

from ferrule.backends.qnn.caches import Lane
from ferrule.backends.qnn.tensor_types import Array
from ferrule.graph.batch import Run
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import KeyValueCache, Rope, Window


@dataclass(frozen=True)
class Step:
    run: Run
    count: int  # how many of the run's last rows the graph is to compute
    size: int  # how many rows it has. The spare ones repeat the last, so they overflow only if that does.
    values: dict[Tensor, Array]  # each for some of the run's last rows
    lanes: dict[KeyValueCache, Lane]
    histories: dict[Tensor, Array]  # of convolutions

    @property
    def positions(self) -> Array:
        return self.run.position + self.run.rows - self.count + np.minimum(np.arange(self.size), self.count - 1)

    def rows(self, node: Tensor) -> Array:
        known = self.values[node]
        if not len(known):
            return np.ones((self.size, *node.shape), known.dtype)
        return known[np.clip(np.arange(self.size) + len(known) - self.count, 0, len(known) - 1)]

    def turns(self, op: Rope, width: int) -> Array:
        """[row, 2, width]: the factors of each value, and of the other one of its pair."""
        turns, (first, second) = op.turns(self.positions, self.run.long), pairs(op)
        factors = np.zeros((self.size, 2, width))
        factors[:, 0] = 1
        factors[:, 0, first] = factors[:, 0, second] = turns.real
        factors[:, 1, first], factors[:, 1, second] = -turns.imag, turns.imag
        return factors

    def taps(self, window: Window, steps: int) -> Array:
        """Each window's steps and then the next history's, as places in: the history, the rows' steps, one of zeros."""
        kept, fresh = window.history, not self.run.position
        zeros = kept + self.size * steps
        real = max(math.ceil((self.count - self.run.padding) * steps), 0)
        places, edges = np.arange(kept * fresh, kept + real), (kept * fresh, -real % window.stride)
        if window.edges == "zeros":
            places = np.pad(places, edges, constant_values=zeros)
        elif window.edges == "repeat":
            places = np.pad(places, edges, "edge")
        else:  # a signal too short to mirror goes on with zeros
            places = np.pad(np.append(places, [zeros] * (max(edges) + 1 - len(places))), edges, "reflect")
        places = np.append(places, np.full(zeros, zeros))
        starts = np.arange(0, self.size * steps, window.stride)
        windows = places[starts[:, None] + np.arange(window.taps) * window.dilation]
        return np.append(windows, places[self.count * steps :][:kept]).astype(np.int32)


def pairs(op: Rope) -> tuple[Array, Array]:
    index = np.arange(len(op.frequencies))
    return (2 * index, 2 * index + 1) if op.interleaved else (index, index + len(index))
