"""The steps and buffers of a graph for one size of batch, as they are gathered."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from ferrule.backends.cuda.kernels import rowwise
from ferrule.backends.cuda.kernels.ends import End
from ferrule.backends.cuda.language import ceil_div, power_of_two
from ferrule.backends.cuda.resident import Resident
from ferrule.backends.cuda.steps import Buffer, Number, Step, Threads
from ferrule.graph.batch import Batch
from ferrule.graph.nodes import Inputs, Tensor
from ferrule.graph.ops import Axis

T = TypeVar("T")
Feed = Callable[[Batch, Inputs], NDArray[Any]]  # work that Python does before each pass: the start of a buffer
_LEAST_PAGES = 1024
_USUAL = Threads()


def _padded(count: int) -> int:
    """Powers of two, and from 128 on four sizes to each doubling."""
    step = power_of_two(count) if count <= 128 else max(power_of_two(count) // 8, 64)
    return ceil_div(count, step) * step


class Sizes(NamedTuple):
    """All that the launches depend on. Batches are padded to a few of these, and positions are only data."""

    rows: int
    outputs: int
    runs: int
    pages: int

    @staticmethod
    def of(batch: Batch) -> Sizes:
        pages = sum(max(len(run.pages), len(run.window_pages)) for run in batch.runs)
        counts = batch.length(Axis.ROWS), batch.length(Axis.OUTPUTS), len(batch.runs)
        return Sizes._make([*map(_padded, counts), power_of_two(pages, _LEAST_PAGES)])

    def length(self, axis: Axis | None) -> int:
        return self.outputs if axis is Axis.OUTPUTS else self.rows


class Listing:
    def __init__(self, resident: Resident, sizes: Sizes) -> None:
        self.resident, self.sizes, self.chip = resident, sizes, resident.machine.chip
        self.steps: list[Step] = []
        self.feeds: dict[Buffer, Feed] = {}
        self.makers: dict[Buffer, Step] = {}
        self._shared: dict[Hashable, Any] = {}

    def inner_rows(self, node: Tensor) -> int:
        """One of the batch's rows may hold several of a kernel's, which are as long as the last axis."""
        return self.sizes.length(node.axis) * node.size // (node.shape[-1] if node.shape else 1)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """For what several nodes can use."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def fed(self, key: Hashable, dtype: str, count: int, feed: Feed) -> Buffer:
        buffer = self.once(key, lambda: Buffer(dtype, count))
        self.feeds.setdefault(buffer, feed)
        return buffer

    def add(
        self,
        kernel: Callable[..., None],
        items: int,
        end: End,
        *arguments: Any,
        threads: Threads = _USUAL,
        after: Sequence[Buffer] = (),
    ) -> None:
        self.makers[end.y] = step = Step(kernel, items, threads, end, arguments, after)
        if items:
            self.steps.append(step)

    def in_strips(self, kernel: Callable[..., None], rows: int, end: End, *arguments: Any) -> None:
        self.add(kernel, ceil_div(rows * end.width, rowwise.STRIP), end, Number(rows), *arguments)

    def in_whole_rows(self, rows: int, end: End, *arguments: Any) -> None:
        items, warps = ceil_div(rows, rowwise.whole_rows_an_item(end.width)), power_of_two(end.width // 512, 4, 32)
        self.add(rowwise.whole_rows, items, end, Number(rows), *arguments, threads=Threads(warps))
