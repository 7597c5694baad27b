"""What the runtime asks of a back end.

Each package beside this file is a kind of device, such as `cuda`, and needs no registering. Its one entry point is
`devices(automatic: bool) -> list[Device]`, in its `__init__.py`, which leaves heavy imports to `Device.open`. With
`automatic` it lists only what `auto` may choose. That call is part of every start, so it has to be quick.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ferrule.formats.reals import REAL_TYPES
from ferrule.graph.batch import Batch
from ferrule.graph.nodes import Graph, Inputs, Tensor
from ferrule.graph.ops import Store


class Program(Protocol):
    """A compiled graph with its weights and its state. One thread at a time may use it.

    A back end's programs inherit from this class, and define `results` and `copy`.
    """

    def results(self, batch: Batch, inputs: Inputs) -> list[NDArray[Any]]:
        """An array for each of `Graph.results`, which later runs leave alone. The axis of outputs may be empty.

        A piece of state takes memory from the first time that it is named.
        """

    def copy(self, store: Store, source: int, destination: int) -> None:
        """Only ever of a store that the graph uses."""

    def run(self, batch: Batch, inputs: Inputs) -> NDArray[np.float32]:
        return self.results(batch, inputs)[0]


CANDIDATE = np.dtype([("token", np.int64), ("logit", np.float32)])


@runtime_checkable
class ShortlistingProgram(Protocol):
    """What a program may add, where fetching whole rows of logits is slow."""

    def shortlists(self, batch: Batch, inputs: Inputs, count: int) -> NDArray[Any]:
        """[row, count] of CANDIDATE: the greatest of each row of `run`, in any order, and NaN before all."""


class Memory(NamedTuple):
    """In bytes, without the state, which is `Graph.piece_bytes`."""

    weights: int  # in the form that the device keeps them in. Those of several layers add up.
    working: int  # for one step. Layers take turns with it, so a program needs about that of its largest.


class Backend(Hashable, Protocol):
    @property
    def name(self) -> str:
        """That of its `Device`."""

    @property
    def shares_memory(self) -> bool:
        """Whether its memory is the machine's own, so that what it takes is lost to the CPU."""

    def refusal(self, node: Tensor) -> str | None:
        """Why this back end cannot run `node`, or None if it can."""

    def free_memory(self) -> int:
        """What weights and state can still take. It falls as they do."""

    def memory(self, nodes: Sequence[Tensor], rows: int) -> Memory:
        """What these nodes, usually one layer's, take in steps of up to `rows` rows. It reads no weight."""

    def compile(self, graph: Graph) -> Program: ...


@runtime_checkable
class SharingBackend(Protocol):
    """What a back end may add, for a model of which it gets several parts. Without it, each part counts in full."""

    def compile_together(self, graphs: Sequence[Graph]) -> Sequence[Program]:
        """Programs that never run at once. They have one working memory, and hold a weight that they share once."""


@runtime_checkable
class BoundedBackend(Protocol):
    """What a back end of fixed shapes adds."""

    @property
    def longest_context(self) -> int:
        """The most tokens that a sequence can have in its caches."""


def unusable_weight(node: Tensor) -> str | None:
    """A refusal that compiled back ends share. A parameter may be of any type, since the host decodes it."""
    if (weight := node.weight) and node.axis and not (weight.type.quantized or weight.type in REAL_TYPES):
        return f"{weight.name} is stored as {weight.type.name}, which is not a type for weights"
    return None


class Device(NamedTuple):
    """Where none of a kind can be listed, one entry has the kind alone as its name, and gives the reason."""

    name: str  # as `--device` takes it: "cuda:0", "qnn:htp"
    description: str
    memory: int  # in all, or 0 if that is unknown
    open: Callable[[int | None], Backend]  # given the number of threads, if the user chose one. It may raise Error.
    unavailable: str | None = None  # the reason and the remedy, in full sentences
    usual: bool = True  # whether the kind alone, such as "cuda", includes it
