"""A value for every token of the text, kept on disk so that memory does not grow with the text."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ferrule.calibration.pieces import Array, Values, model_inputs
from ferrule.graph import ops
from ferrule.graph.nodes import Graph, Tensor


class Shelf:
    """A file for each node, written a window at a time. The model's own inputs are always there."""

    def __init__(self, stem: Path, graph: Graph, windows: NDArray[np.int32]) -> None:
        self._stem, self._graph, self._windows = stem, graph, windows
        self._numbers = {node: number for number, node in enumerate(graph.nodes)}
        self._spare: list[Tensor] = []  # whose files can be written over, which is several times as fast

    def _path(self, node: Tensor) -> Path:
        return self._stem.with_name(f"{self._stem.name}-{self._numbers[node]}.values")

    def put(self, window: int, values: Values) -> None:
        for node, array in values.items():
            if not window:
                self._start(node)
            with self._path(node).open("r+b") as file:
                file.seek(window * array.nbytes)
                file.write(np.ascontiguousarray(array).data)

    def _start(self, node: Tensor) -> None:
        if node in self._spare:
            self._spare.remove(node)
        elif old := next((each for each in self._spare if each.size == node.size), None):
            self._spare.remove(old)
            self._path(old).replace(self._path(node))
        else:
            self._path(node).write_bytes(b"")

    def window(self, node: Tensor, index: int) -> Array:
        if isinstance(node.op, ops.Input):
            return model_inputs(self._graph, self._windows[index])[node]
        length = self._windows.shape[1]
        return self.rows(node, slice(index * length, (index + 1) * length), node.size).reshape(length, *node.shape)

    def rows(self, node: Tensor, chosen: slice | Array, width: int) -> Array:
        """Some rows, with the whole text's values seen as rows of that width."""
        stored = np.memmap(self._path(node), node.dtype, "r").reshape(-1, width).view(np.ndarray)
        return stored[chosen]

    def secure(self, nodes: Iterable[Tensor]) -> None:
        """Wait until these would outlast a power cut."""
        for node in nodes:
            with self._path(node).open("r+b") as file:
                os.fsync(file.fileno())

    def drop(self, nodes: Iterable[Tensor]) -> None:
        self._spare += [node for node in nodes if node not in self._spare and self._path(node).exists()]

    def clear(self) -> None:
        for path in self._stem.parent.glob(f"{self._stem.name}-*.values"):
            path.unlink()
        self._spare.clear()
