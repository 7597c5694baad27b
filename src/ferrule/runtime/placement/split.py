"""Cutting a graph into parts, and running them one after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.protocol import Program, SharingBackend
from ferrule.graph.batch import Batch
from ferrule.graph.nodes import Graph, Inputs, Tensor
from ferrule.graph.ops import Axis, Input, Store
from ferrule.runtime.placement.parts import Part
from ferrule.runtime.placement.units import is_leaf


def _name(part: int, result: int) -> str:
    return f"part{part}_result{result}"


def cut(graph: Graph, groups: Sequence[Sequence[Tensor]]) -> list[Graph]:
    """A graph for each group of nodes. A group reads only earlier ones, and the last one has the result."""
    if len(groups) == 1:
        return [graph]
    owners = {node: index for index, group in enumerate(groups) for node in group if not is_leaf(node)}
    wanted = {each for node, index in owners.items() for each in node.inputs if owners.get(each, index) != index}
    parts, crossing = [], dict[Tensor, Tensor]()
    for index, group in enumerate(groups):
        own, results = dict[Tensor, Tensor](), list[Tensor]()
        for node in (each for each in group if not is_leaf(each)):
            own[node] = replace(node, inputs=tuple(own.get(each) or crossing.get(each, each) for each in node.inputs))
            if node in wanted or node is graph.result:
                crossing[node] = Tensor(Input(_name(index, len(results)), node.limit), (), node.axis, node.shape)
                results.append(own[node])
        parts.append(replace(graph, result=results[0], other_results=tuple(results[1:])))
    return parts


class SplitProgram(Program):
    """Results pass between the parts through the machine's memory."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._graphs, programs = [part.graph for part in parts], dict[int, Program]()
        # The CPU comes last, since it makes do with whatever memory is left.
        for backend in sorted(dict.fromkeys(part.backend for part in parts), key=lambda each: each.name == "cpu"):
            own = {index: part.graph for index, part in enumerate(parts) if part.backend is backend}
            together = isinstance(backend, SharingBackend) and backend.compile_together(list(own.values()))
            programs.update(zip(own, together or map(backend.compile, own.values()), strict=True))
        self._programs = [programs[index] for index in range(len(parts))]
        self._names = [[_name(index, n) for n in range(len(each.results))] for index, each in enumerate(self._graphs)]
        last_readers = {op.name: index for index, each in enumerate(self._graphs) for op, _ in each.inputs}
        self._spent = [[name for name, last in last_readers.items() if last == index] for index in range(len(parts))]
        self._for_outputs = [
            not each.piece_bytes and all(result.axis is Axis.OUTPUTS for result in each.results)
            for each in self._graphs
        ]

    def results(self, batch: Batch, inputs: Inputs) -> list[NDArray[Any]]:
        values, has_outputs = dict(inputs), batch.length(Axis.OUTPUTS) > 0
        for index, program in enumerate(self._programs):
            if has_outputs or not self._for_outputs[index]:
                results = program.results(batch, values)
            else:
                results = [np.zeros((0, *each.shape), each.dtype) for each in self._graphs[index].results]
            values.update(zip(self._names[index], results, strict=True))
            for name in self._spent[index]:
                del values[name]
        return results

    def copy(self, store: Store, source: int, destination: int) -> None:
        for graph, program in zip(self._graphs, self._programs, strict=True):
            if store in graph.piece_bytes:
                program.copy(store, source, destination)
