"""The memory that a placement takes on each device."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import cache

from ferrule.backends.protocol import Backend, SharingBackend
from ferrule.graph.nodes import Graph
from ferrule.graph.ops import PAGE_TOKENS, Store
from ferrule.runtime.placement.parts import SPARE_BYTES, Demand, Usage
from ferrule.runtime.placement.units import Unit

_SLOTS = 4  # a running sequence's, and a few snapshots

Homes = Mapping[Unit, Backend]


class Ledger:
    """`promised` is what other graphs have yet to take."""

    def __init__(
        self,
        graph: Graph,
        units: Sequence[Unit],
        backends: Sequence[Backend],
        demand: Demand,
        promised: Mapping[Backend, int],
    ) -> None:
        self._units, self._promised = units, promised
        self.free = {backend: backend.free_memory() for backend in backends}
        self._host = [backend for backend in backends if backend.shares_memory]
        rows = max(demand.rows, demand.tokens) if graph.needs_whole_sequences else demand.rows
        self._memory = cache(lambda backend, *some: backend.memory([x for unit in some for x in unit.nodes], rows))
        self._recent = graph.window + rows
        self.reserve(demand.tokens)

    def reserve(self, tokens: int) -> None:
        """From now on, count a cache of so many tokens."""
        pages, recent = (-(-each // PAGE_TOKENS) for each in (tokens, self._recent))
        counts = {Store.PAGES: pages, Store.WINDOW_PAGES: min(pages, recent + 1), Store.SLOTS: _SLOTS}
        self.tokens = tokens
        self._state = {
            unit: sum(size * counts[store] for store, size in unit.piece_bytes.items()) for unit in self._units
        }

    def weights(self, unit: Unit, backend: Backend) -> int:
        return self._memory(backend, unit).weights

    def usage(self, homes: Homes, backend: Backend) -> Usage:
        """Neighbours are one program. Units that have no home yet part them."""
        programs = [list(run) for home, run in itertools.groupby(self._units, homes.get) if home is backend]
        own = [unit for program in programs for unit in program]
        if own and isinstance(backend, SharingBackend):
            programs = [own]
        weights = sum(self.weights(unit, backend) for unit in own)
        ends = self._units[0], self._units[-1]
        if len(own) > 1 and (programs[0][0], programs[0][-1]) == ends:  # which may have one embedding between them
            weights += self._memory(backend, *ends).weights - sum(self.weights(unit, backend) for unit in ends)
        working = sum(max(self._memory(backend, unit).working for unit in program) for program in programs)
        return Usage(weights, working, sum(self._state[unit] for unit in own))

    def left(self, homes: Homes, backend: Backend) -> int:
        """What stays free on the device, which may be less than nothing."""
        left = self.free[backend] - self._taken(homes, backend)
        if backend.shares_memory:
            to_come = sum(state for unit, state in self._state.items() if unit not in homes)
            taken = to_come + sum(self._taken(homes, each) for each in self._host)
            left = min(left, max(self.free[each] for each in self._host) - taken)
        return left - SPARE_BYTES

    def _taken(self, homes: Homes, backend: Backend) -> int:
        return sum(self.usage(homes, backend)) + self._promised.get(backend, 0)
