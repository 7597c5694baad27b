"""Running a piece of a model on one window of text, with values given at any nodes and wanted at any others."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.protocol import Backend
from ferrule.graph import build, ops
from ferrule.graph.batch import Batch, Run
from ferrule.graph.expression import Expression
from ferrule.graph.nodes import Graph, Tensor, in_order
from ferrule.graph.ops import PAGE_TOKENS, Axis, Weight
from ferrule.layers.derived import RowRange
from ferrule.layers.vocabulary import POSITIONS, SEGMENTS, TOKENS

Array = NDArray[Any]
Values = dict[Tensor, Array]


def for_every_row(graph: Graph) -> Graph:
    """The same model with a result for each token, before any pooling, and with one product for each stored matrix."""
    changed, wholes = dict[Tensor, Tensor](), dict[tuple[Weight, tuple[Tensor, ...]], Tensor]()
    for node in graph.nodes:
        op, inputs = node.op, tuple(changed[each] for each in node.inputs)
        if isinstance(op, ops.Pool):
            return Graph(inputs[0])
        new = replace(node, inputs=inputs, axis=node.axis and Axis.ROWS)
        if isinstance(op, ops.Select):
            new = inputs[0]
        elif isinstance(op, ops.Product) and isinstance(part := op.weight, RowRange):
            whole = replace(new, op=replace(op, weight=part.source), shape=(*node.shape[:-1], part.source.shape[-2]))
            new = build.part(wholes.setdefault((part.source, inputs), whole), part.rows.start, node.shape[-1])
        elif node.weight and inputs:  # choosing outputs makes twins of what both they and a cache need
            new = wholes.setdefault((node.weight, inputs), new)
        changed[node] = new
    return Graph(changed[graph.result])


def operands(node: Tensor) -> list[Tensor]:
    """Its inputs, with the keys and values in place of a cache, which is no array."""
    return [x for each in node.inputs for x in (each.inputs if isinstance(each.op, ops.CacheWrite) else [each])]


def is_sum(node: Tensor) -> bool:
    return node.op == ops.Map(Expression.input(0) + Expression.input(1))


def model_inputs(graph: Graph, window: NDArray[np.int32]) -> Values:
    given = {TOKENS: window, POSITIONS: np.arange(len(window), dtype=np.int32), SEGMENTS: np.zeros_like(window)}
    return {node: given[op.name] for op, node in graph.inputs}


def crossings(places: Mapping[Tensor, float]) -> dict[Tensor, float]:
    """Given the piece of each node, the last piece that reads each value that leaves its own."""
    last: dict[Tensor, float] = {}
    for node, place in places.items():
        for each in operands(node):
            if places.get(each, place) < place:
                last[each] = max(last.get(each, place), place)
    return last


class Piece:
    """All that lies between the `known` nodes and the `wanted` ones. `swap` may give a node another weight."""

    def __init__(
        self,
        backend: Backend,
        wanted: Iterable[Tensor],
        known: Container[Tensor] = (),
        swap: Callable[[Weight], Weight] = lambda weight: weight,
    ) -> None:
        self.wanted, self.reads = list(wanted), list[Tensor]()
        own: dict[Tensor, Tensor] = {}

        def is_given(node: Tensor) -> bool:
            return node in known or isinstance(node.op, ops.Input)

        for node in in_order(self.wanted, stop=is_given):
            if is_given(node):
                own[node] = Tensor(ops.Input(str(len(self.reads)), node.limit), (), node.axis, node.shape)
                self.reads.append(node)
            else:
                op = (
                    replace(node.op, weight=swap(node.op.weight))
                    if isinstance(node.op, ops.Product | ops.Gather)
                    else node.op
                )
                own[node] = replace(node, op=op, inputs=tuple(own[each] for each in node.inputs))
        first, *others = (own[each] for each in self.wanted)
        self._program = backend.compile(Graph(first, other_results=tuple(others)))

    def __call__(self, given: Callable[[Tensor], Array]) -> Values:
        inputs = {str(index): np.ascontiguousarray(given(node)) for index, node in enumerate(self.reads)}
        rows = len(inputs["0"])
        pages = range(-(-rows // PAGE_TOKENS))
        results = self._program.results(Batch([Run(0, rows, pages, 0, pages)]), inputs)
        return dict(zip(self.wanted, results, strict=True))
