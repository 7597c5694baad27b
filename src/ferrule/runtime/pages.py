"""Which tokens each cache page holds, so that a prefix is computed once.

Pages form a tree: a page's children are the ways in which its sequence has gone on. A full page never changes, and any
number of sequences share it. A sequence's last, unfinished page is its own until the sequence ends.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ferrule.graph.ops import PAGE_TOKENS

_WORTH_A_COPY = 8  # tokens: fewer are computed again about as quickly


@dataclass(eq=False)
class Page:
    number: int
    users: int = 1
    tokens: tuple[int, ...] = ()  # set while the page is in the tree
    parent: Page | None = None
    children: dict[tuple[int, ...], Page] = field(default_factory=dict)


@dataclass
class History:
    """One sequence's pages, which hold its first `length` tokens."""

    pages: list[Page] = field(default_factory=list)
    length: int = 0


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


class PagePool:
    """`room` tells how many more pages fit now. Those of ended sequences are kept until more than `keep` are idle."""

    def __init__(self, room: Callable[[], int], keep: int, copy: Callable[[int, int], None]) -> None:
        self.created = 0
        self._room, self._keep, self._copy = room, keep, copy
        self._root = Page(-1)
        self._idle: OrderedDict[Page, None] = OrderedDict()  # longest idle first, and a child before its parent
        self._blank: list[int] = []

    def could_hold(self, tokens: int) -> bool:
        """If no other sequence needed any page."""
        missing = -(-tokens // PAGE_TOKENS) - self.created
        return missing <= 0 or missing <= self._room()

    def resume(self, tokens: Sequence[int]) -> History:
        """A history that holds as long a prefix of `tokens` as is known."""
        history, parent = History(), self._root
        while len(rest := tuple(tokens[history.length : history.length + PAGE_TOKENS])) == PAGE_TOKENS:
            if rest not in parent.children:
                break
            parent = self._use(parent.children[rest])
            history.pages.append(parent)
            history.length += PAGE_TOKENS
        nearest = max(parent.children.values(), key=lambda child: common_length(child.tokens, rest), default=None)
        if nearest and (page := self._branch_from(nearest, shared := common_length(nearest.tokens, rest))):
            history.pages.append(page)
            history.length += shared
        return history

    def _branch_from(self, source: Page, shared: int) -> Page | None:
        """A page of one's own that starts with the first `shared` tokens of `source`."""
        if shared == len(source.tokens):  # an unfinished page, of which nothing would be lost
            self._detach(self._use(source))
            return source
        if shared < _WORTH_A_COPY:
            return None
        self._use(source)
        if page := self._new_page():
            self._copy(source.number, page.number)
        self._drop(source)
        return page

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
        history.length = length

    def release(self, history: History, tokens: Sequence[int]) -> None:
        full, rest = divmod(history.length, PAGE_TOKENS)
        if rest:
            self._publish(history, full, tokens[history.length - rest : history.length])
        while history.pages:
            self._drop(history.pages.pop())
        history.length = 0

    def _publish(self, history: History, index: int, tokens: Sequence[int]) -> None:
        page, parent, key = history.pages[index], history.pages[index - 1] if index else self._root, tuple(tokens)
        if twin := parent.children.get(key):
            history.pages[index] = self._use(twin)
            self._drop(page)
        else:
            page.parent, page.tokens, parent.children[key] = parent, key, page

    def _use(self, page: Page) -> Page:
        self._idle.pop(page, None)
        page.users += 1
        return page

    def _drop(self, page: Page) -> None:
        page.users -= 1
        if page.users == 0 and page.parent:
            self._idle[page] = None
        elif page.users == 0:
            self._blank.append(page.number)

    def _detach(self, page: Page) -> None:
        assert page.parent and not page.children
        del page.parent.children[page.tokens]
        page.parent, page.tokens = None, ()

    def _new_page(self) -> Page | None:
        if self._blank:
            return Page(self._blank.pop())
        if self._idle and (len(self._idle) > self._keep or not self._room()):
            oldest, _ = self._idle.popitem(last=False)
            self._detach(oldest)
            return Page(oldest.number)
        if not self._room():
            return None
        self.created += 1
        return Page(self.created - 1)
