"""Running a lowered graph: one copy to the card, one replay of a CUDA graph, and one copy back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ferrule.backends.cuda.language import ceil_div
from ferrule.backends.cuda.lowering.listing import Feed, Listing, Sizes
from ferrule.backends.cuda.lowering.nodes import Lowering
from ferrule.backends.cuda.machine import Machine
from ferrule.backends.cuda.resident import Resident
from ferrule.backends.cuda.steps import Buffer, Launch, launches
from ferrule.backends.protocol import CANDIDATE, Program
from ferrule.graph.batch import Batch
from ferrule.graph.fusion import merge_maps
from ferrule.graph.memory import Lifetime, plan_memory
from ferrule.graph.nodes import Graph, Inputs
from ferrule.graph.ops import Axis, Store
from ferrule.graph.stages import in_stages, stages_in_use

_KEPT_PASSES = 128
_ALIGNMENT = 256


class Pass(NamedTuple):
    """All of it is at fixed addresses."""

    replay: Callable[[], None]
    feeds: list[tuple[Feed, NDArray[np.uint8]]]  # each with its part of `staged`
    staged: torch.Tensor
    given: torch.Tensor  # where that goes
    results: list[torch.Tensor]


class Workspace:
    """The working memory of programs that never run at once, and the passes that are recorded in it."""

    def __init__(self, machine: Machine, programs: int) -> None:
        self._machine, self.kept = machine, programs * _KEPT_PASSES
        self.arena, self.staging = machine.allocate(0), machine.allocate(0)
        self.passes: dict[tuple[Resident, Sizes], Pass] = {}  # the most recently used is last

    def fit(self, plan: Plan) -> None:
        if plan.size > len(self.arena):
            self.passes.clear()
            self.arena = self._machine.allocate(0)  # the old one goes first
            self.arena = self._machine.allocate(plan.size * 5 // 4)
        if plan.given_bytes > len(self.staging):
            self.staging = self._machine.staging(2 * plan.given_bytes)


class CudaProgram(Program):
    def __init__(self, graph: Graph, resident: Resident, workspace: Workspace) -> None:
        self.graph, self.resident, self._workspace = merge_maps(graph), resident, workspace
        self._machine = resident.machine
        Lowering(self.graph, resident, Sizes(1, 1, 1, 1))  # which takes in the weights, while their files are open

    def results(self, batch: Batch, inputs: Inputs) -> list[NDArray[Any]]:
        return self._machine.fetch(self._start(batch, inputs))

    def shortlists(self, batch: Batch, inputs: Inputs, count: int) -> NDArray[Any]:
        logits = self._start(batch, inputs)[0]
        greatest = logits.topk(min(count, logits.shape[1]), sorted=False)  # NaN counts as the greatest
        values, tokens = self._machine.fetch(greatest)
        listed = np.empty(values.shape, CANDIDATE)
        listed["token"], listed["logit"] = tokens, values
        return listed

    def copy(self, store: Store, source: int, destination: int) -> None:
        self.resident.piece(store, destination).copy_(self.resident.piece(store, source))

    def _start(self, batch: Batch, inputs: Inputs) -> list[torch.Tensor]:
        self.graph.check(batch, inputs)
        prepared = self._prepare(Sizes.of(batch))
        for feed, room in prepared.feeds:
            content = np.ascontiguousarray(feed(batch, inputs)).ravel().view(np.uint8)
            room[: len(content)], room[len(content) :] = content, 0
        prepared.given.copy_(prepared.staged, non_blocking=True)
        prepared.replay()
        lengths = (batch.length(node.axis or Axis.ROWS) for node in self.graph.results)
        return [each[:length] for each, length in zip(prepared.results, lengths, strict=True)]

    def _prepare(self, sizes: Sizes) -> Pass:
        passes, key = self._workspace.passes, (self.resident, sizes)
        passes[key] = prepared = passes.pop(key, None) or self._record(sizes)
        if len(passes) > self._workspace.kept:
            del passes[next(iter(passes))]
        return prepared

    def _record(self, sizes: Sizes) -> Pass:
        lowered = Lowering(self.graph, self.resident, sizes)
        self._workspace.fit(plan := Plan(lowered, lowered.results))
        arena, staging = self._workspace.arena, self._workspace.staging
        results = [
            plan.part(arena, buffer).view(torch.int32 if node.limit else torch.float32).view(-1, *node.shape)
            for buffer, node in zip(lowered.results, self.graph.results, strict=True)
        ]
        feeds = [(feed, plan.part(staging, buffer).numpy()) for buffer, feed in lowered.feeds.items()]
        replay = self._machine.record(plan.launches(arena.data_ptr()))
        return Pass(replay, feeds, staging[: plan.given_bytes], arena[: plan.given_bytes], results)


class Plan:
    """Steps in stages, and their buffers in one stretch of memory. Those that Python fills come first."""

    def __init__(self, listing: Listing, results: Sequence[Buffer]) -> None:
        self._stages, self._fixed = in_stages(listing.steps), listing.resident.addresses
        lives = {
            buffer: Lifetime(*use, ceil_div(buffer.size, _ALIGNMENT) * _ALIGNMENT)
            for buffer, use in stages_in_use(self._stages, listing.feeds, results).items()
            if buffer not in self._fixed
        }
        self._offsets, self.size = plan_memory(lives)
        self.given_bytes = sum(lives[buffer].size for buffer in listing.feeds)

    def part(self, memory: torch.Tensor, buffer: Buffer) -> torch.Tensor:
        return memory[self._offsets[buffer] :][: buffer.size]

    def launches(self, start: int) -> list[Launch]:
        addresses = self._fixed | {buffer: start + offset for buffer, offset in self._offsets.items()}
        return [each for stage in self._stages for each in launches(stage, addresses)]
