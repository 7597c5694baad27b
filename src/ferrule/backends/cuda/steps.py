"""Steps, which name a kernel and its buffers, and launches, which are several steps of one stage in one kernel."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ferrule.backends.cuda.kernels.ends import End
from ferrule.backends.cuda.language import Source, Value, source, tl, when

_MOST_JOINED = 4


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: str  # as Triton's signatures spell it
    count: int

    @property
    def size(self) -> int:
        return self.count * int(self.dtype.lstrip("fpbiu")) // 8


@dataclass(frozen=True)
class Number:
    """An int32 that comes with each launch, so that layers and sizes of batch can share a kernel."""

    value: int


@dataclass(frozen=True)
class _Parameter:
    type: str


class Threads(NamedTuple):
    warps: int = 4
    stages: int = 1  # of loads that a loop keeps under way, in shared memory


@dataclass(eq=False)
class Step:
    """In the kernel, each Buffer is a pointer and each Number a value, also inside tuples. The rest is compiled in."""

    kernel: Callable[..., None]
    items: int
    threads: Threads
    end: End
    arguments: tuple[Any, ...]
    after: Sequence[Buffer] = ()

    @cached_property
    def writes(self) -> list[Buffer]:
        return [each for each in _taken_apart(self.end.outputs)[1] if isinstance(each, Buffer)]

    @cached_property
    def reads(self) -> list[Buffer]:
        return [each for each in (*self.parts[1], *self.after) if isinstance(each, Buffer) and each not in self.writes]

    @cached_property
    def parts(self) -> tuple[Any, list[Buffer | Number]]:
        return _taken_apart((self.kernel, Number(self.items), self.end, *self.arguments))


def _mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(tree, tuple):
        return change(tree)
    return getattr(tree, "_make", tuple)([_mapped(each, change) for each in tree])


def _taken_apart(tree: Any) -> tuple[Any, list[Buffer | Number]]:
    """What is compiled in, and what is not."""
    leaves: list[Buffer | Number] = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, Buffer | Number):
            return leaf
        leaves.append(leaf)
        return _Parameter(f"*{leaf.dtype}" if isinstance(leaf, Buffer) else "i32")

    return _mapped(tree, take), leaves


class Kernel(NamedTuple):
    name: str
    body: str
    types: tuple[str, ...]  # of its parameters p0, p1, …
    threads: Threads


class Launch(NamedTuple):
    kernel: Kernel
    items: int
    arguments: list[int]


def launches(stage: Sequence[Step], addresses: Mapping[Buffer, int]) -> list[Launch]:
    """A launch costs more than most steps of generation do, so steps with the same threads share one."""
    alike, result = defaultdict[Threads, list[Step]](list), []
    for step in stage:
        alike[step.threads].append(step)
    for threads, steps in alike.items():
        for start in range(0, len(steps), _MOST_JOINED):
            joined = steps[start : start + _MOST_JOINED]
            leaves = (leaf for step in joined for leaf in step.parts[1])
            arguments = [addresses[leaf] if isinstance(leaf, Buffer) else leaf.value for leaf in leaves]
            kernel = _traced(tuple(step.parts[0] for step in joined), threads)
            result.append(Launch(kernel, sum(step.items for step in joined), arguments))
    return result


@lru_cache(1024)
def _traced(steps: tuple[Any, ...], threads: Threads) -> Kernel:
    types: list[str] = []

    def declare(leaf: Any) -> Any:
        if not isinstance(leaf, _Parameter):
            return leaf
        types.append(leaf.type)
        return Value(f"p{len(types) - 1}")

    token = source.set(text := Source())
    try:
        item = tl.program_id(0)
        for kernel, items, *arguments in _mapped(steps, declare):
            if len(steps) == 1:
                kernel(item, *arguments)
                continue
            with when((item >= 0) & (item < items)):
                kernel(item, *arguments)
            item -= items
    finally:
        source.reset(token)
    name = "_and_".join(name for name, _ in itertools.groupby(step[0].__name__ for step in steps))
    return Kernel(name, "\n".join(text.lines), tuple(types), threads)
