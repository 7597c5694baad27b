"""A hybrid's recurrent state. It cannot be wound back, so a prefix is reused only where a snapshot was kept."""

from collections.abc import Callable, Sequence

from ferrule.graph.ops import Store
from ferrule.runtime.stock import Allowance, Stock

Prefix = tuple[int, ...]


class Slots:
    def __init__(self, allowance: Allowance, copy: Callable[[Store, int, int], None]) -> None:
        self._snapshots: dict[Prefix, int] = {}  # the tokens that each has seen
        self.stock, self._copy = Stock[Prefix](allowance, self._snapshots.pop), copy

    def lengths(self, tokens: Sequence[int]) -> list[int]:
        """Of the prefixes that have a snapshot, longest first."""
        whole = tuple(tokens)
        return sorted((len(prefix) for prefix in self._snapshots if whole[: len(prefix)] == prefix), reverse=True)

    def start(self, tokens: Sequence[int]) -> int | None:
        """A slot with the state after these tokens, which are none or have a snapshot. None if memory is short."""
        if not tokens:
            return self.stock.take()
        source = self._snapshots[prefix := tuple(tokens)]
        self.stock.idle.move_to_end(prefix)
        if (slot := self.stock.take()) is not None and slot != source:
            self._copy(Store.SLOTS, source, slot)
        return slot

    def keep(self, slot: int, tokens: Sequence[int]) -> None:
        """Make a snapshot of a slot that has seen these tokens, and is no longer in use."""
        if self._snapshots.setdefault(prefix := tuple(tokens), slot) != slot:
            self.free(slot)
        self.stock.idle[prefix] = None
        self.stock.idle.move_to_end(prefix)

    def free(self, *slots: int | None) -> None:
        self.stock.blank += [slot for slot in slots if slot is not None]
