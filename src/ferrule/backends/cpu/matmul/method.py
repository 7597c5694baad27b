"""What the ways of multiplying have in common."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ferrule import jit
from ferrule.backends.cpu.matmul.layout import panel_block_bytes, panel_rows
from ferrule.backends.cpu.matmul.rounding import RoundedLayout
from ferrule.formats.tensor_types import TensorType
from ferrule.jit import CACHE_LINE, Index, Pointer, Target, Value, Variable, i64, u8

_AHEAD, _PAGE = 8192, 4096  # bytes


@dataclass(frozen=True)
class Job:
    """Some rows of activations, times a few panels."""

    panels: Pointer  # their addresses, followed by those of the panels that come next
    x: Pointer
    first_row: Value
    rows: Value
    columns: Value  # of the result: fewer than the panels have rows, at the end of a matrix
    depth: Value
    sums: Pointer  # [row, the rows of the panels], in whole tiles; zero at first
    channels: Value  # of a convolution, whose `x` is a table [row, tap] of the addresses of so many floats

    def panel(self, index: Index) -> Pointer:
        return Pointer.at(self.panels[index], u8)


@dataclass(frozen=True)
class Method:
    kind: TensorType
    target: Target
    tall: int  # rows of activations in a tile
    panels: int  # in a job

    @property
    def columns(self) -> int:
        return self.panels * panel_rows(self.kind, self.target.lanes)

    @property
    def block_bytes(self) -> int:
        return panel_block_bytes(self.kind, self.target.lanes)

    @property
    def rounded(self) -> RoundedLayout | None:
        """How the activations must be prepared, unless they are read as floats."""
        return None

    def activation_bytes(self, depth: int) -> int:
        """How much of each row is read again and again, and so should stay in the cache."""
        return depth if self.rounded else 4 * depth

    def multiply(self, job: Job) -> None:
        raise NotImplementedError

    def sums_at(self, job: Job, row: Index, vector: Index) -> Pointer:
        return job.sums + row * self.columns + vector * self.target.lanes

    @contextmanager
    def running_sums(self, job: Job, tile: Index, vectors: int = 0) -> Iterator[list[list[Variable]]]:
        """One tile's sums [row, vector], taken up where the slab before left them, and put back afterwards."""
        lanes = self.target.lanes
        places = [
            [self.sums_at(job, tile * self.tall + row, vector) for vector in range(vectors or self.columns // lanes)]
            for row in range(self.tall)
        ]
        sums = [[Variable(place.load(lanes)) for place in row] for row in places]
        yield sums
        for row_places, row_sums in zip(places, sums, strict=True):
            for place, total in zip(row_places, row_sums, strict=True):
                place.store(total.value)


class NextPanels:
    """Fetches the next job's panels into the cache, a little at each step of this job's arithmetic."""

    def __init__(self, method: Method, job: Job, steps: Value) -> None:
        self._panels = [job.panel(method.panels + index) for index in range(method.panels)]
        self._stride = jit.ceil_div(job.depth // method.kind.block_size * method.block_bytes, steps)
        self._fetched, self._due = Variable(i64(0)), Variable(i64(0))

    def step(self) -> None:
        self._due.value += self._stride
        with jit.repeat_while(lambda: self._fetched.value < self._due.value):
            for panel in self._panels:
                (panel + self._fetched.value).prefetch(level=2)
            self._fetched.value += CACHE_LINE


class Stream:
    """Prefetching for memory that is read from end to end: each line, a fixed distance ahead.

    Some memory delivers much more to a core that reads several pages at once. There, while one window of pages is read
    in order, the next is fetched crosswise: the first line of each page, then the second, and so on.
    """

    def __init__(self, start: Pointer, *, once: bool = False) -> None:
        """What is read only `once` is kept from pushing everything else out of the caches."""
        self._pages, self._level = jit.target().pages_at_once, 0 if once else 1
        self._turn = self._pages * CACHE_LINE
        self._reached = Variable((start.address + (self._turn - 1)) & -self._turn)

    def read(self, block: Pointer, start: int, stop: int) -> None:
        """These bytes of a block are read next."""
        if self._pages == 1:
            for line in range(jit.ceil_div(start, CACHE_LINE), jit.ceil_div(stop, CACHE_LINE)):
                (block + (line * CACHE_LINE + _AHEAD)).prefetch(self._level)
            jit.keep_order()  # left alone, it gathers a block's prefetches into one burst, which stalls
            return
        window = self._pages * _PAGE
        with jit.repeat_while(lambda: self._reached.value < (block + stop).address):
            reached = self._reached.value
            first = Pointer.at((reached & -window) + reached % window // self._pages, u8)
            for page in range(self._pages):
                (first + (window + page * _PAGE)).prefetch(level=2)
            self._reached.value += self._turn
