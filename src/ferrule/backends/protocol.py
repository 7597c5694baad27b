"""What the runtime asks of a back end."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ferrule.graph.batch import Batch
from ferrule.graph.nodes import Graph, Inputs, Tensor
from ferrule.graph.ops import Store


class Program(Protocol):
    """A compiled graph with its weights and its state. One thread at a time may use it."""

    def run(self, batch: Batch, inputs: Inputs) -> NDArray[np.float32]:
        """The graph's result. A piece of state takes memory from the first time that it is named."""

    def copy(self, store: Store, source: int, destination: int) -> None: ...


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def refusal(self, node: Tensor) -> str | None:
        """Why this back end cannot run `node`, or None if it can."""

    def free_memory(self) -> int: ...

    def compile(self, graph: Graph) -> Program: ...
