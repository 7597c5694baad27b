"""Latents to codes and back. The products run on a back end; choosing and adding up entries is cheap, and done here."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.protocol import Backend
from ferrule.formats.decode import dequantize
from ferrule.graph import build
from ferrule.graph.nodes import Graph
from ferrule.layers.chain import signal
from ferrule.layers.codebooks import Codebook, Quantizer, Space
from ferrule.layers.derived import constant, decoded
from ferrule.runtime.codecs.passes import Passes

Floats = NDArray[np.float32]
CodeArray = NDArray[np.int32]


class Codebooks:
    """All of a codec's, in the order of their rows in an array of codes. Each is prepared when first used."""

    def __init__(self, quantizers: Sequence[Quantizer], backends: Sequence[Backend]) -> None:
        self._quantizers = quantizers
        self._compiled = cache(lambda graph: Passes(graph, backends))
        self._scores = cache(_scores)

    def codes(self, latents: Floats, count: int) -> CodeArray:
        """[frames, width] -> [count, frames]. The frames must fill whole strides."""
        rows: list[CodeArray] = []
        for quantizer in self._quantizers:
            codebooks = quantizer.codebooks[: count - len(rows)]
            rest = self._enter(quantizer.space, latents) if codebooks else latents
            for book in codebooks:
                pooled = rest.reshape(-1, book.stride, rest.shape[1]).mean(axis=1) if book.stride > 1 else rest
                scores = self._compiled(self._scores(book)).apply(self._enter(book.space, pooled))
                rows.append(scores.argmax(axis=1).astype(np.int32).repeat(book.stride))
                rest = rest - self._entries(book, rows[-1])
        return np.stack(rows)

    def latents(self, codes: CodeArray) -> Floats:
        """[count, frames] -> [frames, width]."""
        parts = []
        for quantizer in self._quantizers:
            own, codes = np.split(codes, [len(quantizer.codebooks)])
            if len(own):
                total = sum(
                    map(self._entries, quantizer.codebooks[1:], own[1:]), self._entries(quantizer.codebooks[0], own[0])
                )
                parts.append(self._leave(quantizer.space, total))
        return sum(parts[1:], parts[0])

    def unrounded(self, latents: Floats) -> Floats:
        """What `latents(codes(...))` would give if the codebooks were exact."""
        parts = [self._leave(each.space, self._enter(each.space, latents)) for each in self._quantizers]
        return sum(parts[1:], parts[0])

    def _entries(self, book: Codebook, codes: CodeArray) -> Floats:
        return self._leave(book.space, dequantize(book.entries.raw()[codes], book.entries.type))

    def _enter(self, space: Space | None, x: Floats) -> Floats:
        return self._compiled(space.enter).apply(x) if space else x

    def _leave(self, space: Space | None, x: Floats) -> Floats:
        return self._compiled(space.leave).apply(x) if space else x


def _scores(book: Codebook) -> Graph:
    """Greatest for the nearest entry: x . entry / |entry| in direction, and x . entry - |entry|^2 / 2 in distance."""
    size, width = book.entries.shape
    squares = np.square(decoded(book.entries), dtype=np.float64).sum(axis=1)
    products = build.matmul(signal(1, width), book.entries, round_activations=False)
    if book.space:
        inverses = build.parameter(constant(1 / np.maximum(np.sqrt(squares), 1e-12)), size)
        return Graph(build.elementwise(lambda product, inverse: product * inverse, products, inverses))
    return Graph(build.add(products, build.parameter(constant(squares / -2), size)))
