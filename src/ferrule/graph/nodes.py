"""Tensors, each the result of one op, and the graph that leads to some of them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.base.files import Stamp
from ferrule.graph import ops
from ferrule.graph.batch import Batch
from ferrule.graph.ops import PAGE_TOKENS, Axis, Input, KeyValueCache, Op, Store, Weight

Inputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Tensor:
    """Float32 and channels-last, unless it holds ids, which are int32."""

    op: Op
    inputs: tuple[Tensor, ...] = field(repr=False)
    axis: Axis | None
    shape: tuple[int, ...]  # of one row

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def limit(self) -> int | None:
        """If it holds ids, what they are all below."""
        if isinstance(self.op, ops.TopK):
            return self.inputs[0].size
        return self.op.limit if isinstance(self.op, Input) else None

    @property
    def dtype(self) -> type[np.float32 | np.int32]:
        return np.float32 if self.limit is None else np.int32

    @property
    def weight(self) -> Weight | None:
        return self.op.weight if isinstance(self.op, ops.Parameter | ops.Product | ops.Gather | ops.Lstm) else None


def in_order(results: Iterable[Tensor], stop: Callable[[Tensor], bool] = lambda _: False) -> list[Tensor]:
    """These tensors and all that they depend on, each after its inputs. The search goes no further than a `stop`."""
    done: dict[Tensor, None] = {}
    stack = list(results)
    while stack:
        if (missing := [each for each in stack[-1].inputs if each not in done]) and not stop(stack[-1]):
            stack.extend(reversed(missing))
        else:
            done[stack.pop()] = None
    return list(done)


@dataclass(frozen=True)
class Graph:
    """A model, or a part of one, whose inputs are then other parts' results: floats or ids, on either axis.

    A cache's write and all its readers are in one part. No result is an input, a parameter or a cache's write.
    """

    result: Tensor
    sources: tuple[Stamp, ...] = ()  # the files that all its weights follow from, if they are known
    other_results: tuple[Tensor, ...] = ()

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self.result, *self.other_results)

    @cached_property
    def nodes(self) -> list[Tensor]:
        return in_order(self.results)

    @cached_property
    def caches(self) -> list[KeyValueCache]:
        return [node.op.cache for node in self.nodes if isinstance(node.op, ops.CacheWrite)]

    @cached_property
    def window(self) -> int:
        """The most positions that a query sees in window pages."""
        return max((cache.window or 0 for cache in self.caches if cache.store is Store.WINDOW_PAGES), default=0)

    @cached_property
    def long_after(self) -> float:
        """The length past which a whole sequence is given other positions, so that it has to be computed anew."""
        return max((node.op.long_after for node in self.nodes if isinstance(node.op, ops.Rope)), default=0) or math.inf

    @cached_property
    def inputs(self) -> list[tuple[Input, Tensor]]:
        return [(node.op, node) for node in self.nodes if isinstance(node.op, Input)]

    @cached_property
    def piece_bytes(self) -> dict[Store, int]:
        return piece_bytes(self.nodes)

    @cached_property
    def needs_whole_sequences(self) -> bool:
        return any(isinstance(node.op, ops.Pool) for node in self.nodes) or not all(c.causal for c in self.caches)

    def check(self, batch: Batch, inputs: Inputs) -> None:
        """Refuse inputs that would take a kernel outside its memory."""
        for run in batch.runs:
            for store in self.piece_bytes.keys() - {Store.SLOTS}:
                first, pages = run.pages_in(store)
                assert first * PAGE_TOKENS <= max(run.position + 1 - self.window, 0)
                assert (first + len(pages)) * PAGE_TOKENS >= run.position + run.rows
            assert not self.needs_whole_sequences or run.position == 0
        for op, node in self.inputs:
            given = inputs[op.name]
            assert given.shape == (batch.length(node.axis or Axis.ROWS), *node.shape) and given.dtype == node.dtype
            if op.limit is not None and given.view(np.uint32).max(initial=0) >= op.limit:
                raise Error(f"The input {op.name} has a value outside 0 to {op.limit - 1}.")


def piece_bytes(nodes: Sequence[Tensor]) -> dict[Store, int]:
    """The size of one piece of each store that these nodes use."""
    sizes = Counter({Store.SLOTS: 4 * sum(map(_slot_floats, nodes))})
    for cache in (node.op.cache for node in nodes if isinstance(node.op, ops.CacheWrite)):
        sizes[cache.store] += cache.page_bytes
    return +sizes


def _slot_floats(node: Tensor) -> int:
    match node.op:
        case ops.Convolve(window=window) | ops.Filter(window):
            return window.history * node.inputs[0].shape[1]
        case ops.Lstm():
            return 2 * node.shape[1]
        case ops.DeltaRule():
            return node.inputs[0].shape[1] * node.size
    return 0
