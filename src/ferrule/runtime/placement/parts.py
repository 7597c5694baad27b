"""A graph's parts on their devices: choosing them, compiling them, and the room that is left for state."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ferrule.backends.protocol import Backend, Program
from ferrule.graph.nodes import Graph
from ferrule.graph.ops import Store

SPARE_BYTES = 128 << 20  # stay free on each device, for logits and for what estimates miss
_ANY_NUMBER = 1 << 30


class Demand(NamedTuple):
    """What there has to be room for, beside the weights."""

    rows: int  # in a step
    tokens: int  # in the cache
    most_tokens: int = 0  # that would be of use, if they cost nothing


class Usage(NamedTuple):
    weights: int
    working: int
    state: int


class Part(NamedTuple):
    backend: Backend
    graph: Graph


class Placement(NamedTuple):
    graph: Graph
    parts: list[Part]  # in the order that they run
    # The rest is left out if there was only one device to choose.
    usage: Mapping[Backend, Usage] = {}
    budgets: Mapping[Backend, int] = {}  # all that state may take, on devices with memory of their own
    passed_by: Mapping[str, str] = {}  # for each device that something did not go to, a sentence that says why
    tokens: int = 0  # of cache that the devices were left room for

    @property
    def device(self) -> str:
        return ",".join(dict.fromkeys(part.backend.name for part in self.parts))

    def compile(self) -> Program:
        if len(self.parts) == 1:
            return self.parts[0].backend.compile(self.parts[0].graph)
        from ferrule.runtime.placement.split import SplitProgram

        return SplitProgram(self.parts)

    def room(self, store: Store, created: Callable[[Store], int]) -> Callable[[], int]:
        """How many more pieces fit at the time of asking. A piece spans the devices, so the tightest decides.

        `created` counts the pieces handed out so far, some of which take their memory only in the coming step.
        """
        sizes = defaultdict[Backend, Counter[Store]](Counter)
        for backend, graph in self.parts:
            sizes[backend].update(graph.piece_bytes)
        on_host = sum(own[store] for backend, own in sizes.items() if backend.shares_memory)
        budgets = self.budgets

        def room_on(backend: Backend) -> int:
            free, own = backend.free_memory() - SPARE_BYTES, sizes[backend]
            if backend in budgets:
                free = min(free, budgets[backend] - sum(created(each) * size for each, size in own.items()))
            return max(free, 0) // (on_host if backend.shares_memory else own[store])

        holders = [backend for backend, own in sizes.items() if own[store]]
        return lambda: min(map(room_on, holders), default=_ANY_NUMBER)


def place(graph: Graph, backends: Sequence[Backend], demand: Demand, promised: Mapping[Backend, int] = {}) -> Placement:
    """`promised` is memory that other graphs have yet to take. With the CPU alone, there is nothing to work out."""
    if len(backends) == 1 and not any(map(backends[0].refusal, graph.nodes)):
        return Placement(graph, [Part(backends[0], graph)])
    from ferrule.runtime.placement.planner import Plan

    return Plan(graph, backends, demand, promised).placement()
