"""Sharing one stretch of memory among buffers that are never needed at the same time."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    first: int  # the step that writes it
    last: int  # the last step that reads it
    size: int


def plan_memory(buffers: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the size of the whole. A buffer takes the lowest gap that it fits in."""
    offsets: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last step
    total = 0
    for key, life in sorted(buffers.items(), key=lambda pair: pair[1].first):
        live = sorted(each for each in live if each[2] >= life.first)
        offset = 0
        for start, end, _ in live:
            if start - offset >= life.size:
                break
            offset = max(offset, end)
        offsets[key] = offset
        live.append((offset, offset + life.size, life.last))
        total = max(total, offset + life.size)
    return offsets, total
