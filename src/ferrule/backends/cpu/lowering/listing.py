"""The steps and buffers of a graph, as they are gathered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ferrule.backends.cpu import attention, rowwise, spans
from ferrule.backends.cpu.elementwise import Elementwise
from ferrule.backends.cpu.steps import Buffer, Feed, Frame, Step
from ferrule.graph.ops import Axis, Store, Weight
from ferrule.jit import CACHE_LINE, Kernel, Launch, Target, ceil_div


class End(NamedTuple):
    """Where a node's result goes, perhaps through a map that has other operands too."""

    y: Buffer
    then: Elementwise | None = None
    operands: Sequence[Buffer] = ()


class Listing:
    def __init__(self, target: Target, large: bool) -> None:
        self.target, self.large = target, large  # whether its weights are far more than any cache holds
        self.steps: list[Step] = []
        self.feeds: dict[Buffer, Feed] = {}
        self.arrays: dict[Buffer, NDArray[Any]] = {}  # parameters and tables, which stay where they are
        self.tiles = {axis: Buffer(axis, 8 * len(attention.Tile._fields)) for axis in Axis}
        self.spans = Buffer(Axis.ROWS, 8 * len(spans.Span._fields))
        self.piece_bytes = Counter[Store]()
        self.shared: dict[Hashable, Buffer] = {}  # what several nodes can use: rounded rows, rotations

    def fed(self, key: Hashable, buffer: Buffer, feed: Feed) -> Buffer:
        if key not in self.shared:
            self.shared[key], self.feeds[buffer] = buffer, feed
        return self.shared[key]

    def set_aside(self, store: Store, size: int) -> int:
        """So many bytes in each piece of a store. Returns where they start."""
        start = self.piece_bytes[store]
        self.piece_bytes[store] += ceil_div(size, CACHE_LINE) * CACHE_LINE
        return start

    def rowwise(
        self, kernel: Kernel, y: Buffer, arguments: Sequence[Buffer | int], width: int, **constants: Hashable
    ) -> None:
        """One of the batch's rows may hold several of the kernel's, which are `width` long."""
        address, inner = kernel.address(self.target, width=width, **constants), y.row_bytes // (4 * width)

        def launch(frame: Frame) -> Launch:
            rows = frame.sizes.length(y.axis) * inner
            return Launch(address, [rows, *frame.words(y, *arguments)], ceil_div(rows, rowwise.rows_an_item(width)))

        self.steps.append(Step([each for each in arguments if isinstance(each, Buffer)], [y], launch))

    def each_row(
        self,
        kernel: Kernel,
        arguments: Sequence[Buffer | Weight | int],
        writes: list[Buffer],
        items_a_row: int = 1,
        after: Sequence[Buffer] = (),
        wave: int = 0,
        **constants: Hashable,
    ) -> None:
        """A kernel over signals. It gets the table of spans first, and also waits for the buffers `after`."""
        address, arguments = kernel.address(self.target, **constants), [self.spans, *arguments]

        def launch(frame: Frame) -> Launch:
            return Launch(address, frame.words(*arguments), frame.sizes.rows * items_a_row, wave)

        reads = [each for each in (*arguments, *after) if not isinstance(each, int) and each not in writes]
        self.steps.append(Step(reads, writes, launch))
