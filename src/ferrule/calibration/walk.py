"""Taking the whole text through a model in stages, stopping before each of some matrices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from ferrule.calibration.pieces import Array, Piece, crossings
from ferrule.calibration.subject import Subject, work
from ferrule.graph import ops
from ferrule.graph.nodes import Tensor, in_order
from ferrule.graph.ops import Weight


class Walk:
    """`original` holds the full model's values. With `swap`, `changed` holds those of a model with other weights.

    Both use the experts that the full model chooses, so that their values can be compared.
    """

    def __init__(
        self, subject: Subject, names: Collection[str], folder: Path, swap: Callable[[Weight], Weight] | None = None
    ) -> None:
        self._subject, self._swap = subject, swap
        stops = {subject.uses[name][0] for name in names}
        self._stage_of: dict[Tensor, float] = {}
        for node in subject.graph.nodes:
            if node.inputs:
                self._stage_of[node] = max(self._stage_of.get(each, 0) for each in node.inputs) + (node in stops)
        self._last_readers = crossings(self._stage_of)
        self.waves: list[list[Tensor]] = [[] for _ in range(int(max((self._stage_of[n] for n in stops), default=0)))]
        for node in filter(stops.__contains__, subject.graph.nodes):
            self.waves[int(self._stage_of[node]) - 1].append(node)
        self.original, self.changed = (subject.shelf(folder / name) for name in ("original", "changed"))
        for shelf in (self.original, self.changed):
            shelf.clear()  # of what a killed run left

    @property
    def shelf_bytes(self) -> int:
        """The most that one shelf needs."""
        spans = [(self._stage_of[node], last, node.size) for node, last in self._last_readers.items()]
        held = (sum(size for first, last, size in spans if first <= stage <= last) for stage in range(len(self.waves)))
        return 4 * self._subject.windows.size * max(held, default=0)

    def is_ready(self, node: Tensor, stop: Tensor) -> bool:
        """Whether the shelves hold `node` while the walk waits at `stop`."""
        return self._stage_of.get(node, float("inf")) < self._stage_of[stop] <= self._last_readers.get(node, 0)

    def work(self, stage: int) -> int:
        return work(self.waves[stage - 1]) if stage else 0

    def advance(self, stage: int) -> None:
        """To where the inputs of that wave are on the shelves."""
        known = {node for node in self._last_readers if self._stage_of[node] < stage}
        wanted = [node for node in self._last_readers if self._stage_of[node] == stage]
        choices = {node for node in in_order(wanted, known.__contains__) if isinstance(node.op, ops.TopK)}
        if wanted:
            backend = self._subject.backend
            full = Piece(backend, dict.fromkeys([*wanted, *choices - known]), known)
            floats = [node for node in wanted if node not in choices]
            other = Piece(backend, floats, known | choices, self._swap) if self._swap else None
            for window in range(len(self._subject.windows)):
                self.original.put(window, full(partial(self.original.window, index=window)))
                if other:
                    self.changed.put(window, other(partial(self._changed_window, window)))
        spent = [node for node, last in self._last_readers.items() if last == stage]
        self.original.drop(spent)
        self.changed.drop(spent)

    def _changed_window(self, window: int, node: Tensor) -> Array:
        return (self.original if node.limit else self.changed).window(node, window)


def by_input(wave: list[Tensor]) -> Iterator[list[Tensor]]:
    """Products that read the same values share their statistics."""
    groups = defaultdict(list)
    for node in wave:
        groups[node.inputs if isinstance(node.op, ops.Product) else node].append(node)
    return iter(groups.values())
