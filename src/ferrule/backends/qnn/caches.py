"""Keys and values. The runtime's pages are shared and scattered, while a graph takes one array of a fixed size.

So the pages are the truth, and each running sequence has a *lane*: arrays that show its pages in order, and that are
bound to the graph as they lie. A step copies into the lane only the pages that have changed.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.backends.qnn.tensor_types import Array
from ferrule.graph.batch import Run
from ferrule.graph.ops import PAGE_TOKENS, KeyValueCache

_WHOLE_RING = 1024  # a window up to this size has its full lane from the start, which spares compiling again
_stamps = itertools.count()


def lane_tokens(cache: KeyValueCache, span: int) -> int:
    """For sequences of up to `span` tokens. With a window, the lane is a ring of pages."""
    if not cache.window:
        return span
    return min((-(-cache.window // PAGE_TOKENS) + 1) * PAGE_TOKENS, max(span, _WHOLE_RING))


def holds(cache: KeyValueCache, span: int, position: int) -> bool:
    """Whether the lane has room for all that a query at `position` sees before itself."""
    return min(position, lane_tokens(cache, 1 << 62)) <= lane_tokens(cache, span)


def visible(cache: KeyValueCache, span: int, positions: Array) -> Array:
    """[row, the lane's tokens and then the rows]: what each of these consecutive positions attends to."""
    pages, start = lane_tokens(cache, span) // PAGE_TOKENS, positions[0]
    last = (start - 1) // PAGE_TOKENS
    shown = ((last - (last - np.arange(pages)) % pages)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()
    keys = np.concatenate([np.where(shown < start, shown, -1), start + np.arange(len(positions))])
    back = positions[:, None] - keys
    return (keys >= 0) & (back >= 0) & (back < (cache.window or np.inf))


@dataclass
class _Page:
    keys: Array  # [head, token, width]
    values: Array
    stamp: int  # pages with the same one have the same content


class Lane:
    def __init__(self, cache: KeyValueCache, tokens: int, real: np.dtype[Any]) -> None:
        self.keys = np.zeros((cache.heads, cache.key_width, tokens), real)  # transposed, as the product takes them
        self.values = np.zeros((cache.heads, tokens, cache.value_width), real)
        self.stamps = [-1] * (tokens // PAGE_TOKENS)

    def shows(self, place: int, page: _Page) -> bool:
        return self.stamps[place % len(self.stamps)] == page.stamp

    def show(self, place: int, page: _Page) -> None:
        place %= len(self.stamps)
        tokens = slice(place * PAGE_TOKENS, (place + 1) * PAGE_TOKENS)
        self.keys[..., tokens], self.values[:, tokens] = page.keys.swapaxes(1, 2), page.values
        self.stamps[place] = page.stamp


class PagedCache:
    def __init__(self, cache: KeyValueCache, real: np.dtype[Any]) -> None:
        self._cache, self._real = cache, real
        self._pages: dict[int, _Page] = {}
        self._lanes: list[Lane] = []  # the last one was used last

    def copy(self, source: int, destination: int) -> None:
        page = self._page(source)
        self._pages[destination] = _Page(page.keys.copy(), page.values.copy(), page.stamp)

    def lane(self, run: Run, span: int, most_lanes: int) -> Lane:
        """One that shows what came before the run."""
        (first, numbers), tokens = run.pages_in(self._cache.store), lane_tokens(self._cache, span)
        oldest = max(run.position + 1 - self._cache.window, 0) if self._cache.window else 0
        places = range(oldest // PAGE_TOKENS, -(-run.position // PAGE_TOKENS))
        seen = [(place, self._page(numbers[place - first])) for place in places]
        self._lanes = [each for each in self._lanes if each.values.shape[1] == tokens]
        lane = next((each for each in self._lanes if seen and each.shows(*seen[-1])), None)
        lane = lane or (self._lanes[0] if len(self._lanes) >= most_lanes else Lane(self._cache, tokens, self._real))
        self._lanes = [*(each for each in self._lanes if each is not lane), lane]
        for place, page in seen:
            if not lane.shows(place, page):
                lane.show(place, page)
        return lane

    def write(self, run: Run, lane: Lane, keys: Array, values: Array) -> None:
        """Both are [row, head, width]."""
        (first, numbers), end = run.pages_in(self._cache.store), run.position + run.rows
        for place in range(run.position // PAGE_TOKENS, -(-end // PAGE_TOKENS)):
            page, base = self._page(numbers[place - first]), place * PAGE_TOKENS
            start, stop = max(run.position, base), min(end, base + PAGE_TOKENS)
            for stored, given in ((page.keys, keys), (page.values, values)):
                stored.swapaxes(0, 1)[start - base : stop - base] = given[start - run.position : stop - run.position]
            page.stamp = next(_stamps)
            lane.show(place, page)

    def _page(self, number: int) -> _Page:
        if number not in self._pages:
            cache = self._cache
            keys, values = (
                np.zeros((cache.heads, PAGE_TOKENS, width), cache.type.dtype)
                for width in (cache.key_width, cache.value_width)
            )
            self._pages[number] = _Page(keys, values, next(_stamps))
        return self._pages[number]
