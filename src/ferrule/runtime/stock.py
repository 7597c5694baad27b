"""Handing out the pieces of one store of state."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

Owner = TypeVar("Owner", bound=Hashable)


class Allowance(NamedTuple):
    room: Callable[[], int]  # how many more pieces fit in memory now
    keep: int  # idle ones, past which the oldest is overwritten before more memory is taken


class Stock(Generic[Owner]):
    """A piece is in use, blank, or *idle*: nobody uses it, but what it holds may be wanted again."""

    def __init__(self, allowance: Allowance, evict: Callable[[Owner], int]) -> None:
        """`evict` takes an idle piece from its owner, and returns its number."""
        self.created = 0
        self.idle: OrderedDict[Owner, None] = OrderedDict()  # longest idle first
        self.blank: list[int] = []
        self._allowance, self._evict = allowance, evict

    def could_give(self, count: int) -> bool:
        """If none were in use."""
        return count <= self.created or count - self.created <= self._allowance.room()

    def take(self) -> int | None:
        if self.blank:
            return self.blank.pop()
        if self.idle and (len(self.idle) > self._allowance.keep or not self._allowance.room()):
            return self._evict(self.idle.popitem(last=False)[0])
        if not self._allowance.room():
            return None
        self.created += 1
        return self.created - 1
