"""Tensors, each the result of one op, and the graph that leads to one of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.graph.batch import Batch
from ferrule.graph.ops import PAGE_TOKENS, Attention, Axis, Input, KeyValueCache, Op

Inputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Tensor:
    """Float32 and channels-last, unless it is an Input of ids."""

    op: Op
    inputs: tuple[Tensor, ...] = field(repr=False)
    axis: Axis | None
    shape: tuple[int, ...]  # of one row

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def in_order(results: Iterable[Tensor]) -> list[Tensor]:
    """These tensors and all that they depend on, each after its inputs."""
    done: dict[Tensor, None] = {}
    stack = list(results)
    while stack:
        if missing := [each for each in stack[-1].inputs if each not in done]:
            stack.extend(reversed(missing))
        else:
            done[stack.pop()] = None
    return list(done)


@dataclass(frozen=True)
class Graph:
    result: Tensor

    @cached_property
    def nodes(self) -> list[Tensor]:
        return in_order([self.result])

    @cached_property
    def caches(self) -> list[KeyValueCache]:
        return [node.op.cache for node in self.nodes if isinstance(node.op, Attention)]

    @cached_property
    def reach(self) -> float:
        """The most positions that any attention looks over."""
        return max((node.op.window or math.inf for node in self.nodes if isinstance(node.op, Attention)), default=0)

    @cached_property
    def inputs(self) -> list[tuple[Input, Tensor]]:
        return [(node.op, node) for node in self.nodes if isinstance(node.op, Input)]

    @property
    def page_bytes(self) -> int:
        return sum(cache.page_bytes for cache in self.caches)

    def check(self, batch: Batch, inputs: Inputs) -> None:
        """Refuse inputs that would take a kernel outside its memory."""
        for run in batch.runs if self.reach else ():
            assert run.first_page * PAGE_TOKENS <= max(run.position + 1 - self.reach, 0)
            assert (run.first_page + len(run.pages)) * PAGE_TOKENS >= run.position + run.rows
        for op, node in self.inputs:
            given = inputs[op.name]
            assert given.shape == (batch.length(Axis.ROWS), *node.shape)
            assert given.dtype == (np.float32 if op.limit is None else np.int32)
            if op.limit is not None and given.view(np.uint32).max() >= op.limit:
                raise Error(f"The input {op.name} has a value outside 0 to {op.limit - 1}.")
