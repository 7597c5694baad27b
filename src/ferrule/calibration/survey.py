"""How much the model's output depends on each product, at each token and in each direction.

The text goes forwards through the full model a layer at a time, and then noise comes back. The noise is drawn so that,
for a small error e in some product's result, the mean of (gradient . e)² is twice the KL divergence that e causes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from ferrule.base.files import atomic_write
from ferrule.base.progress import Step
from ferrule.calibration.gradients import Reverse, softmax
from ferrule.calibration.pieces import Array, Piece, crossings
from ferrule.calibration.sensitivity import Sensitivity, Tally, has_related_outputs
from ferrule.calibration.subject import Subject, work
from ferrule.graph import ops
from ferrule.graph.nodes import Tensor
from ferrule.runtime.placement.units import layers_of

_LOGITS_AT_ONCE = 1 << 24
_WINDOWS_A_ROUNDING = 16  # the cost of rounding activations is one number, which few tokens tell


class Survey:
    def __init__(self, subject: Subject, folder: Path) -> None:
        self._subject, self._folder = subject, folder
        self._layer_of = layers_of(subject.graph)
        self._layers = sorted(set(self._layer_of.values()))
        self._last_readers = crossings(self._layer_of)
        self._values = subject.shelf(folder / "forward")
        self._gradients = [subject.shelf(folder / name) for name in ("even", "odd")]

    def of(self, name: str) -> Sensitivity:
        """Of all uses together."""
        found = []
        for node in self._subject.uses[name]:
            with np.load(self._record(node)) as stored:
                found.append(Sensitivity(**stored))
        return found[0] if not self._subject.is_table(name) else Sensitivity.of_table(found, self._subject.windows.size)

    def _record(self, node: Tensor) -> Path:
        return self._folder / f"sensitivity-{self._subject.graph.nodes.index(node)}.npz"

    def _done(self, direction: str, layer: float) -> Path:
        return self._folder / f"{direction}-{layer}.done"

    @property
    def disk_bytes(self) -> int:
        """That the steps will take, about."""
        sizes = [node.size for node in self._last_readers if not self._done("forward", self._layer_of[node]).exists()]
        unmeasured = (node for uses in self._subject.uses.values() for node in uses if not self._record(node).exists())
        squares = sum(node.size**2 for node in unmeasured if has_related_outputs(node))
        return 4 * (self._subject.windows.size * (sum(sizes) + 2 * max(sizes, default=0)) + squares)

    def steps(self) -> Iterator[Step]:
        """Those that no earlier run has done."""
        for direction, layers, run, effort in (
            ("forward", self._layers[:-1], self._forward, 1),
            ("backward", self._layers[::-1], self._backward, 4),
        ):
            for layer in layers:
                if not self._done(direction, layer).exists():
                    yield Step(effort * work(self._nodes(layer)), partial(run, layer))

    def _nodes(self, layer: float) -> list[Tensor]:
        return [n for n, own in self._layer_of.items() if own == layer and not isinstance(n.op, ops.CacheWrite)]

    def _piece(self, layer: float, wanted: list[Tensor]) -> Piece:
        return Piece(
            self._subject.backend,
            wanted,
            {node for node, own in self._layer_of.items() if own < layer and node in self._last_readers},
        )

    def _forward(self, layer: float) -> None:
        piece = self._piece(layer, [node for node in self._nodes(layer) if node in self._last_readers])
        for window in range(len(self._subject.windows)):
            self._values.put(window, piece(partial(self._values.window, index=window)))
        self._values.secure(piece.wanted)
        self._done("forward", layer).touch()

    def _backward(self, layer: float) -> None:
        nodes, turn = self._nodes(layer), self._layers.index(layer)
        # A layer hands on the gradients of all that is read from it onwards, and leaves alone those that it was given.
        incoming, outgoing = self._gradients[(turn + 1) % 2], self._gradients[turn % 2]
        live = [node for node in self._last_readers if node.limit is None]
        given = [node for node in live if self._layer_of[node] <= layer < self._last_readers[node]]
        handed_on = [node for node in live if self._layer_of[node] < layer <= self._last_readers[node]]
        subject, piece = self._subject, self._piece(layer, nodes)
        reverse = Reverse(nodes, subject.backend, subject.threads)
        tallies = {node: Tally(node, subject) for uses in subject.uses.values() for node in uses if node in nodes}

        def pull_back(window: int, rows: slice) -> list[Array]:
            values = {node: self._values.window(node, window)[rows] for node in piece.reads}
            values |= piece(values.__getitem__)
            gradients = {node: incoming.window(node, window)[rows] for node in given}
            if result in nodes:
                gradients[result] = _noise(values[result], (window, rows.start), of_logits=subject.generates)
            for node, gradient, parts in reverse(values, gradients):
                if node in tallies:
                    tallies[node].add(gradient, *(values[each] for each in node.inputs))
                    if parts and parts[0] is not None and window % _WINDOWS_A_ROUNDING == 0:
                        tallies[node].add_rounding(values[node.inputs[0]], parts[0])
            return [gradients[node] for node in handed_on]

        # The output layer takes each token by itself, and a window's logits can be the largest arrays of all.
        (count, length), result = subject.windows.shape, subject.graph.result
        step = max(_LOGITS_AT_ONCE // result.size, 1) if subject.generates and layer == math.inf else length
        with threadpool_limits(1):  # NumPy's products are small here
            for window in range(count):
                parts = [pull_back(window, slice(start, start + step)) for start in range(0, length, step)]
                outgoing.put(window, dict(zip(handed_on, map(np.concatenate, zip(*parts, strict=True)), strict=True)))
        outgoing.secure(handed_on)
        for node, tally in tallies.items():
            with atomic_write(self._record(node)) as file:
                np.savez(file, **tally.result()._asdict())
        self._done("backward", layer).touch()
        incoming.drop(given)
        for shelf in (self._values, *self._gradients) if not turn else ():
            shelf.clear()


def _noise(result: Array, seed: tuple[int, int], *, of_logits: bool) -> Array:
    """With the softmax's Fisher matrix as its covariance. Random signs vary much less than sampled tokens would."""
    signs = np.random.default_rng(seed).integers(0, 2, result.shape, np.int8) * 2 - 1
    if not of_logits:
        return signs / np.linalg.norm(result, axis=-1, keepdims=True).clip(1e-10)
    shares = softmax(result.copy())
    noise = np.sqrt(shares) * signs
    shares *= noise.sum(axis=-1, keepdims=True)
    return np.subtract(noise, shares, out=noise)
