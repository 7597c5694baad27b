"""A graph on QNN: each run of a batch is worked through in steps of a fixed size."""

import logging
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.protocol import Program
from ferrule.backends.qnn import caches
from ferrule.backends.qnn.lowering import Lowered
from ferrule.backends.qnn.onnx_graph import OnnxGraph
from ferrule.backends.qnn.package import Package
from ferrule.backends.qnn.provider import Session
from ferrule.backends.qnn.segments import Segment, segments
from ferrule.backends.qnn.shapes import row_counts, spans
from ferrule.backends.qnn.step import Step
from ferrule.backends.qnn.target import Target
from ferrule.backends.qnn.tensor_types import Array, Held
from ferrule.base.errors import Error
from ferrule.graph import ops
from ferrule.graph.batch import Batch, Run
from ferrule.graph.nodes import Graph, Inputs, Tensor
from ferrule.graph.ops import Axis, Store

_LEAST_LANES = 4
_log = logging.getLogger(__name__)


class QnnProgram(Program):
    def __init__(self, graph: Graph, target: Target, package: Package | None, segment_bytes: int) -> None:
        self._graph, self._target, self._package = graph, target, package
        self._segments, self._sizes = segments(graph, target, segment_bytes), row_counts(graph.nodes)
        self._spans = spans(package.context if package else None)  # the first is in use
        held = {weight: Held(weight) for weight in dict.fromkeys(node.weight for node in graph.nodes) if weight}
        self._held = {node: held[node.weight] for node in graph.nodes if node.weight}
        self._lookups = [node for node in graph.nodes if isinstance(node.op, ops.Gather)]
        self._writes = {node.op.cache: node for node in graph.nodes if isinstance(node.op, ops.CacheWrite)}
        self._caches = {cache: caches.PagedCache(cache, target.real) for cache in graph.caches}
        self._slots: dict[int, dict[Tensor, Array]] = {}  # a step replaces a slot's content, and never changes it
        self._prepared: dict[tuple[Segment, int], tuple[Lowered, Session]] = {}
        self._most_lanes = _LEAST_LANES

    def graphs(self) -> list[OnnxGraph]:
        """All that it can need at its present span."""
        return [self._lowered(segment, size).graph for segment in self._segments for size in self._sizes]

    def copy(self, store: Store, source: int, destination: int) -> None:
        if store is Store.SLOTS:
            self._slots[destination] = self._slots.get(source, {})
        for cache, pages in self._caches.items():
            if cache.store is store:
                pages.copy(source, destination)

    def results(self, batch: Batch, inputs: Inputs) -> list[NDArray[Any]]:
        graph = self._graph
        graph.check(batch, inputs)
        self._most_lanes = max(self._most_lanes, len(batch.runs))
        results = [np.empty((batch.length(node.axis or Axis.ROWS), *node.shape), node.dtype) for node in graph.results]
        done = dict.fromkeys(Axis, 0)
        for run in batch.runs:
            for piece in self._pieces(run):
                rows: dict[Axis | None, slice] = {a: slice(done[a], done[a] + piece.length(a)) for a in Axis}
                values = {node: inputs[op.name][rows[node.axis]] for op, node in graph.inputs}
                self._advance(piece, values)
                for node, result in zip(graph.results, results, strict=True):
                    if count := piece.length(node.axis or Axis.ROWS):
                        result[rows[node.axis]] = values[node][-count:]
                done = {axis: rows[axis].stop for axis in Axis}
                if run.snapshot and piece.position + piece.rows == run.position + run.snapshot.rows:
                    self.copy(Store.SLOTS, run.slot, run.snapshot.slot)
        return results

    def _pieces(self, run: Run) -> Iterator[Run]:
        """Each fits a graph, and one ends where a snapshot is due."""
        start, snapshot = 0, run.snapshot.rows if run.snapshot else 0
        while start < run.rows:
            stop = min(start + self._sizes[-1], snapshot if start < snapshot else run.rows)
            outputs = min(max(run.outputs - (run.rows - stop), 0), stop - start)
            padding = max(run.padding - (run.rows - stop), Fraction(0))
            yield run._replace(position=run.position + start, rows=stop - start, outputs=outputs, padding=padding)
            start = stop

    def _advance(self, run: Run, values: dict[Tensor, Array]) -> None:
        """Add the results to `values`. The state changes only once all has gone well."""
        span = self._span_for(run.position)
        lanes = {cache: pages.lane(run, span, self._most_lanes) for cache, pages in self._caches.items()}
        before, after = self._slots.get(run.slot, {}) if run.position else {}, dict[Tensor, Array]()
        for node in self._lookups:
            ids = values[node.inputs[0]]
            values[node] = self._held[node].values(ids.ravel()).reshape(len(ids), *node.shape)
        for segment in self._segments:
            if count := run.length(segment.axis):
                step = Step(run, count, next(size for size in self._sizes if size >= count), values, lanes, before)
                lowered, session = self._prepare(segment, step.size)
                outputs = session.run({name: feed(step) for name, feed in lowered.feeds.items()})
                values |= {node: outputs[name][:count] for node, name in lowered.results.items()}
                after |= {node: outputs[name] for node, name in lowered.histories.items()}
        for cache, write in self._writes.items():
            self._caches[cache].write(run, lanes[cache], *(values[each] for each in write.inputs))
        self._slots[run.slot] = after

    def _span_for(self, position: int) -> int:
        """It only grows, because graphs of another span would hold the weights yet again."""
        fitting = [span for span in self._spans if all(caches.holds(each, span, position) for each in self._caches)]
        if not fitting:
            raise Error(f"On {self._target.name}, a sequence can have at most {self._spans[-1]:,} tokens.")
        if fitting != self._spans:
            self._prepared = {key: each for key, each in self._prepared.items() if not key[0].attends}
            self._spans = fitting
        return fitting[0]

    def _lowered(self, segment: Segment, size: int) -> Lowered:
        return Lowered(segment, self._target, self._held, size, self._spans[0])

    def _prepare(self, segment: Segment, size: int) -> tuple[Lowered, Session]:
        if (segment, size) not in self._prepared:
            lowered = self._lowered(segment, size)
            binary = self._package.binary(lowered.graph.digest()) if self._package else None
            if self._package and not binary:
                _log.warning(
                    "The package lacks a graph, which is compiled here instead. Adapters, another cache type, "
                    "too little memory or another version of Ferrule can cause that."
                )
            self._prepared[segment, size] = lowered, Session(lowered.graph, binary)
        return self._prepared[segment, size]
