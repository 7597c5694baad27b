"""Choosing each layer's device: the first that runs its ops and has room."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from ferrule.backends.protocol import Backend
from ferrule.base.errors import Error
from ferrule.graph.nodes import Graph
from ferrule.runtime.placement.ledger import Ledger
from ferrule.runtime.placement.parts import Demand, Part, Placement
from ferrule.runtime.placement.split import cut
from ferrule.runtime.placement.units import INPUT, OUTPUT, Unit, units_of


class Reason(NamedTuple):
    """Why a unit passed a device by."""

    device: str
    cause: str  # "op", "room", or "little work"
    text: str


class Plan:
    def __init__(
        self, graph: Graph, backends: Sequence[Backend], demand: Demand, promised: Mapping[Backend, int] = {}
    ) -> None:
        self.graph, self.backends, self.units = graph, backends, units_of(graph)
        self.ledger = Ledger(graph, self.units, backends, demand, promised)
        self._refusal = cache(_refusal)
        self._cpu = next((backend for backend in backends if backend.name == "cpu"), None)
        # Whole layers keep the trips between devices few. But a token reads only some of its layer's experts, so
        # where the CPU has to take a share, all else comes before them.
        self._fill()
        if self._spills():
            self._fill(experts_last=True)
        elif len(set(self.homes.values()) - {self._cpu}) > 1:
            self._balance(demand.most_tokens)
        if homeless := [unit for unit in self.units if unit not in self.homes]:
            raise Error(self._why_homeless(homeless[0]))
        self._spare_trips()
        self.usage = {backend: self.ledger.usage(self.homes, backend) for backend in backends}

    def placement(self) -> Placement:
        runs = [(home, list(run)) for home, run in itertools.groupby(self.units, self.homes.__getitem__)]
        graphs = cut(self.graph, [[node for unit in run for node in unit.nodes] for _, run in runs])
        parts = [Part(home, graph) for (home, _), graph in zip(runs, graphs, strict=True)]
        budgets = {
            backend: usage.state + self.ledger.left(self.homes, backend)
            for backend, usage in self.usage.items()
            if not backend.shares_memory
        }
        return Placement(self.graph, parts, self.usage, budgets, self._passed_by(), self.ledger.tokens)

    def _fill(self, *, experts_last: bool = False) -> None:
        """Place all units afresh, a layer at a time."""
        self.homes: dict[Unit, Backend] = {}
        self.reasons: dict[Unit, list[Reason]] = {unit: [] for unit in self.units}
        self.overfull: Backend | None = None  # the CPU, if it has more than its memory holds
        lookups = [unit for unit in self.units[:1] if unit.layers == (INPUT,)]
        turns = {unit: (experts_last and unit.role == "experts", unit.layers) for unit in self.units[len(lookups) :]}
        for (_, layers), group in itertools.groupby(sorted(turns, key=lambda unit: turns[unit][0]), turns.__getitem__):
            last = self.homes.get(self.units[-2]) if layers == (OUTPUT,) else None  # to save a trip back
            self._settle(list(group), sorted(self.backends, key=lambda each: each is not last or each is self._cpu))
        for unit in lookups:  # they gain nothing from a device, except where that saves a trip
            near = self.homes.get(self.units[1]), self._cpu
            self._settle([unit], [each for each in self.backends if each in near or not self._cpu])
            if not self.reasons[unit] and self.homes.get(unit) is not self.backends[0]:
                self.reasons[unit].append(_too_light(self.backends[0]))

    def _spills(self) -> bool:
        """Whether a layer is left to the CPU for lack of room."""
        left = (unit for unit in self.units if self.homes.get(unit, self._cpu) is self._cpu and unit.layers != (INPUT,))
        return any(reason.cause == "room" for unit in left for reason in self.reasons[unit])

    def _balance(self, most_tokens: int) -> None:
        """The fullest device bounds the cache. So double it for as long as the same devices still hold everything."""
        used = {*self.homes.values(), self._cpu}
        while (tokens := self.ledger.tokens) < most_tokens:
            self.ledger.reserve(min(2 * tokens, most_tokens))
            self._fill()
            if self._spills() or not used.issuperset(self.homes.values()):
                self.ledger.reserve(tokens)
                self._fill()
                return

    def _settle(self, group: list[Unit], backends: Iterable[Backend]) -> None:
        for backend in backends:
            refused = {unit: text for unit in group if (text := self._refusal(unit, backend))}
            reasons = {unit: Reason(backend.name, "op", text) for unit, text in refused.items()}
            if taken := [unit for unit in group if unit not in refused]:
                homes = self.homes | dict.fromkeys(taken, backend)
                if (left := self.ledger.left(homes, backend)) >= 0:
                    self.homes = homes
                else:
                    text = f"{backend.name} is {-left:,} bytes short"
                    reasons |= dict.fromkeys(taken, Reason(backend.name, "room", text))
            for unit, reason in reasons.items():
                self.reasons[unit].append(reason)
            group = list(reasons)
        for unit in group:  # the CPU can map its weights from the disk, if it knows their files
            if self._cpu and self.graph.sources and not self._refusal(unit, self._cpu):
                self.homes[unit] = self.overfull = self._cpu
                self.reasons[unit] = [each for each in self.reasons[unit] if each.device != self._cpu.name]

    def _spare_trips(self) -> None:
        """A light unit between two of the CPU's joins them."""
        for index, unit in enumerate(self.units):
            around = {self.homes[each] for each in self.units[max(index - 1, 0) : index + 2] if each is not unit}
            home, cpu = self.homes[unit], self._cpu
            if cpu and around == {cpu} and home is not cpu and unit.is_light and not self._refusal(unit, cpu):
                self.homes[unit] = cpu
                self.reasons[unit].append(_too_light(home))

    def _passed_by(self) -> dict[str, str]:
        """For each device, why the first unit of any weight that passed it by did so."""
        return {
            reason.device: f"For {unit.name}, {reason.text}."
            for unit in sorted(self.units, key=lambda unit: unit.is_light or unit.layers == (INPUT,))[::-1]
            for reason in self.reasons[unit]
        }

    def _why_homeless(self, unit: Unit) -> str:
        largest = max(unit.nodes, key=lambda node: self.backends[-1].memory([node], 1).weights)
        size, op = self.ledger.weights(unit, self.backends[-1]), type(largest.op).__name__
        return (
            f"No device can hold {unit.name}, whose weights take {size:,} bytes and whose largest op is {op}: "
            f"{'; '.join(reason.text for reason in self.reasons[unit])}."
        )


def _too_light(backend: Backend) -> Reason:
    return Reason(backend.name, "little work", f"it is not worth a trip to {backend.name}")


def _refusal(unit: Unit, backend: Backend) -> str | None:
    for node in unit.nodes:
        if reason := backend.refusal(node):
            return f"{backend.name} refuses {type(node.op).__name__}: {reason.rstrip('.')}"
    return None
