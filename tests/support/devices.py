"""Real back ends with fewer ops and less memory, offered under names of their own."""

from ferrule.backends.cpu.backend import CpuBackend
from ferrule.backends.protocol import Device, Program
from ferrule.backends.reference.backend import ReferenceBackend
from ferrule.graph.ops import Store
from ferrule.runtime import devices
from ferrule.runtime.placement.parts import SPARE_BYTES


class Card:
    """It fails if it is given what it refuses, or more than it has room for."""

    shares_memory = False

    def __init__(self, room=1 << 40, refused=(), kind=ReferenceBackend):
        self.room, self.refused, self.inner, self.graphs = room, tuple(refused), kind(), []

    def refusal(self, node):
        return "this card lacks it" if isinstance(node.op, self.refused) else None

    def free_memory(self):
        return self.room + SPARE_BYTES

    def memory(self, nodes, rows):
        return self.inner.memory(nodes, rows)

    def compile(self, graph):
        assert not any(map(self.refusal, graph.nodes))
        self.take(self.memory(graph.nodes, 1).weights)
        self.graphs.append(graph)
        return _Metered(self, graph)

    def take(self, size):
        self.room -= size
        assert self.room >= 0

    @property
    def nodes(self):
        return [node for graph in self.graphs for node in graph.nodes]

    @property
    def names(self):
        return {node.weight.name for node in self.nodes if node.weight}


class _Metered(Program):
    def __init__(self, card, graph):
        self._card, self._sizes, self._program, self._named = card, graph.piece_bytes, card.inner.compile(graph), set()

    def results(self, batch, inputs):
        for run in batch.runs:
            self._name(Store.PAGES, *run.pages)
            self._name(Store.WINDOW_PAGES, *run.window_pages)
            self._name(Store.SLOTS, run.slot, *(run.snapshot or ())[1:])
        return self._program.results(batch, inputs)

    def copy(self, store, source, destination):
        assert store in self._sizes
        self._name(store, destination)
        self._program.copy(store, source, destination)

    def _name(self, store, *numbers):
        new = {(store, number) for number in numbers} - self._named
        self._named |= new
        self._card.take(len(new) * self._sizes.get(store, 0))


class SharingCard(Card):
    def compile_together(self, graphs):
        return [self.compile(graph) for graph in graphs]


def fast_card(room=1 << 40, refused=()):
    return Card(room, refused, CpuBackend)


def offer(monkeypatch, *cards, automatic=False, devices_of=devices.devices_of):
    """As card:0, card:1 and so on. A string stands for one that is unavailable, and gives the reason."""
    listed = []
    for index, card in enumerate(cards):
        if not (reason := card if isinstance(card, str) else None):
            card.name = f"card:{index}"
        listed.append(Device(f"card:{index}", "A card", 1 << 30, lambda threads, card=card: card, reason))

    def with_cards(kind, *, automatic=False, allowed=automatic):
        return listed * (allowed or not automatic) if kind == "card" else devices_of(kind, automatic=automatic)

    monkeypatch.setattr(devices, "KINDS", ["card", "cpu", "reference"])
    monkeypatch.setattr(devices, "devices_of", with_cards)
    return cards
