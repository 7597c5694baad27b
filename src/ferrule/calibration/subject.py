"""The model that is measured, and the text that it is measured on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ferrule import gguf
from ferrule.backends.cpu.backend import CpuBackend
from ferrule.base.errors import Error
from ferrule.calibration.shelf import Shelf
from ferrule.graph import ops
from ferrule.graph.nodes import Graph, Tensor
from ferrule.graph.ops import Weight


def weight_of(node: Tensor) -> Weight:
    assert node.weight
    return node.weight


def matrices_of(graph: Graph) -> dict[str, list[Tensor]]:
    """The nodes that multiply or look up each matrix that the file holds as it is. Only a tied table has two."""
    found = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, ops.MatMul | ops.ExpertMatMul | ops.Gather) and isinstance(node.weight, gguf.Tensor):
            found[node.weight.name].append(node)
    return dict(found)


@dataclass(frozen=True)
class Subject:
    graph: Graph  # with a result for every token
    generates: bool  # whether that result is logits
    windows: NDArray[np.int32]  # [window, token]
    threads: int

    @cached_property
    def backend(self) -> CpuBackend:
        return CpuBackend(self.threads)

    @cached_property
    def uses(self) -> dict[str, list[Tensor]]:
        return matrices_of(self.graph)

    def is_table(self, name: str) -> bool:
        return isinstance(self.uses[name][0].op, ops.Gather)

    def shelf(self, stem: Path) -> Shelf:
        return Shelf(stem, self.graph, self.windows)

    @staticmethod
    def check_finite(values: NDArray[np.floating], name: str) -> None:
        if not np.isfinite(values).all():
            raise Error(f"On this text the model gives NaN or infinity, seen at {name}. Its weights may be damaged.")


def work(nodes: Iterable[Tensor]) -> int:
    """How many weights a token is multiplied by, in these nodes."""
    return sum(node.size * node.inputs[0].shape[-1] for node in nodes if isinstance(node.op, ops.Product))
