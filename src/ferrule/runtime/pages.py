"""Which tokens each cache page holds, so that a prefix is computed once.

Pages form a tree: a page's children are the ways in which its sequence has gone on. A full page never changes, and any
number of sequences share it. A sequence's last, unfinished page is its own until the sequence ends.

In a model with windows, each page has a *window part* too, which a sequence lets go of once its window has passed it.
A prefix can be taken up only while the window before its end is still held.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ferrule.graph.ops import PAGE_TOKENS, Store
from ferrule.runtime.stock import Allowance, Stock

_WORTH_A_COPY = 8  # tokens: fewer are computed again about as quickly
_LEEWAY = 256  # tokens: a request may turn off this long before a mark, and still find its window


@dataclass(eq=False)
class Page:
    number: int
    users: int = 1
    tokens: tuple[int, ...] = ()  # set while the page is in the tree
    parent: Page | None = None
    children: dict[tuple[int, ...], Page] = field(default_factory=dict)
    window_part: int | None = None
    window_users: int = 0
    window_wanted: bool = False  # even when nobody uses it


@dataclass
class History:
    """One sequence's state, after its first `length` tokens."""

    pages: list[Page] = field(default_factory=list)
    length: int = 0
    long: bool = False  # such sequences have other positions, and a tree of their own
    first_window_page: int = 0  # it uses the window parts from this page on
    marks: list[int] = field(default_factory=list)  # lengths at which later requests are likely to take it up
    slot: int | None = None
    spare_slot: int | None = None  # for a snapshot in the step under way

    @property
    def window_parts(self) -> list[int]:
        return [page.window_part for page in self.pages[self.first_window_page :] if page.window_part is not None]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


class PagePool:
    def __init__(
        self, pages: Allowance, copy: Callable[[Store, int, int], None], window: int = 0, parts: Allowance | None = None
    ) -> None:
        self.window_parts = Stock(parts or pages, _take_window_part)
        # A child always goes idle before its parent, so it is evicted first.
        self.pages = Stock[Page](pages, partial(_evict, self.window_parts))
        self._copy, self._window, self._roots = copy, window, (Page(-1), Page(-1))

    def could_hold(self, tokens: int) -> bool:
        """If no other sequence needed any page."""
        return self.pages.could_give(-(-tokens // PAGE_TOKENS))

    def resume(self, tokens: Sequence[int], choices: Iterable[int] | None, long: bool) -> History:
        """A history that holds as long a prefix of `tokens` as it can: of any length, or the first of `choices`."""
        path, known = self._path(tokens, self._roots[long])
        if choices is None:
            rest = known % PAGE_TOKENS
            worthwhile = rest >= _WORTH_A_COPY or (rest and rest == len(path[-1].tokens))
            choices = [*([known] if worthwhile else []), *range(known - rest, 0, -PAGE_TOKENS)]
        length = next((each for each in choices if each <= known and self._has_window(path, each)), 0)
        history = History(path[: -(-length // PAGE_TOKENS)], length, long, self._first_window_page(length))
        for index, page in enumerate(history.pages):
            self._use(page, window=index >= history.first_window_page)
        if length % PAGE_TOKENS and not self._own_last_page(history):
            self._drop_all(history)
            history = History(long=long)
        history.marks = [known] if known >= history.length + PAGE_TOKENS else []
        return history

    def known(self, tokens: Sequence[int], long: bool) -> int:
        """The length of the longest prefix that pages hold."""
        return self._path(tokens, self._roots[long])[1]

    def _path(self, tokens: Sequence[int], parent: Page) -> tuple[list[Page], int]:
        """The pages that hold the longest known prefix, and its length."""
        path, length = list[Page](), 0
        while len(rest := tuple(tokens[length : length + PAGE_TOKENS])) == PAGE_TOKENS and rest in parent.children:
            path.append(parent := parent.children[rest])
            length += PAGE_TOKENS
        nearest = max(
            parent.children.values(),
            key=lambda child: (common_length(child.tokens, rest), child.window_part is not None),
            default=None,
        )
        shared = common_length(nearest.tokens, rest) if nearest else 0
        return [*path, nearest] if nearest and shared else path, length + shared

    def _first_window_page(self, length: int) -> int:
        return max(length + 1 - self._window, 0) // PAGE_TOKENS if self._window else 0

    def _has_window(self, path: list[Page], length: int) -> bool:
        needed = path[self._first_window_page(length) : -(-length // PAGE_TOKENS)] if self._window else []
        return all(page.window_part is not None for page in needed)

    def _own_last_page(self, history: History) -> bool:
        source = history.pages[-1]
        if history.length % PAGE_TOKENS == len(source.tokens):  # an unfinished page, of which nothing would be lost
            _detach(source)
            return True
        if not (page := self._new_page()):
            return False
        self._copy(Store.PAGES, source.number, page.number)
        if source.window_part is not None and page.window_part is not None:
            self._copy(Store.WINDOW_PAGES, source.window_part, page.window_part)
        history.pages[-1] = page
        self._drop(source, window=True)
        return True

    def reserve(self, history: History, length: int) -> bool:
        """Get the pages for that many tokens, if there are enough."""
        while len(history.pages) * PAGE_TOKENS < length:
            if not (page := self._new_page()):
                return False
            history.pages.append(page)
        return True

    def advance(self, history: History, tokens: Sequence[int], length: int) -> None:
        """Note that the first `length` tokens are stored now."""
        for index in range(history.length // PAGE_TOKENS, length // PAGE_TOKENS):
            self._publish(history, index, tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
        passed = range(history.first_window_page, self._first_window_page(length))
        for index in passed:
            distances = (mark - index * PAGE_TOKENS for mark in history.marks)
            history.pages[index].window_wanted |= any(0 < d < self._window + _LEEWAY + PAGE_TOKENS for d in distances)
            self._drop_window_part(history.pages[index])
        history.length, history.first_window_page = length, passed.stop

    def release(self, history: History, tokens: Sequence[int]) -> None:
        full, rest = divmod(history.length, PAGE_TOKENS)
        if rest:
            self._publish(history, full, tokens[history.length - rest : history.length])
        self._drop_all(history)

    def _drop_all(self, history: History) -> None:
        while history.pages:
            page = history.pages.pop()
            page.window_wanted |= (in_window := len(history.pages) >= history.first_window_page)
            self._drop(page, window=in_window)

    def _publish(self, history: History, index: int, tokens: Sequence[int]) -> None:
        page, key = history.pages[index], tuple(tokens)
        parent = history.pages[index - 1] if index else self._roots[history.long]
        if not (twin := parent.children.get(key)):
            page.parent, page.tokens, parent.children[key] = parent, key, page
            return
        if twin.window_part is None:
            twin.window_part, page.window_part = page.window_part, None
        history.pages[index] = self._use(twin, window=True)
        self._drop(page, window=True)

    def _use(self, page: Page, *, window: bool) -> Page:
        self.pages.idle.pop(page, None)
        page.users += 1
        if window and page.window_part is not None:
            self.window_parts.idle.pop(page, None)
            page.window_users += 1
        return page

    def _drop(self, page: Page, *, window: bool) -> None:
        if window:
            self._drop_window_part(page)
        page.users -= 1
        if page.users == 0 and page.parent:
            self.pages.idle[page] = None
        elif page.users == 0:
            self.pages.blank.append(page.number)

    def _drop_window_part(self, page: Page) -> None:
        if page.window_part is None:
            return
        page.window_users -= 1
        if page.window_users == 0 and page.parent and page.window_wanted:
            self.window_parts.idle[page] = None
        elif page.window_users == 0:
            self.window_parts.blank.append(_take_window_part(page))

    def _new_page(self) -> Page | None:
        if (number := self.pages.take()) is None:
            return None
        if not self._window:
            return Page(number)
        if (part := self.window_parts.take()) is None:
            self.pages.blank.append(number)
            return None
        return Page(number, window_part=part, window_users=1)


def _detach(page: Page) -> None:
    assert page.parent and not page.children
    del page.parent.children[page.tokens]
    page.parent, page.tokens = None, ()


def _evict(window_parts: Stock[Page], page: Page) -> int:
    _detach(page)
    if page.window_part is not None:
        del window_parts.idle[page]
        window_parts.blank.append(_take_window_part(page))
    return page.number


def _take_window_part(page: Page) -> int:
    part, page.window_part, page.window_wanted = page.window_part, None, False
    assert part is not None
    return part
