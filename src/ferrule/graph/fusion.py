"""Joining nodes, so that fewer results pass through memory."""

from collections import Counter
from dataclasses import replace
from typing import Literal

from ferrule.graph.expression import Expression
from ferrule.graph.nodes import Graph, Tensor
from ferrule.graph.ops import ClipNorm, Filter, Map, Product

# A map's input is read from each row, is one vector for all rows, is one number for each row, or is the kernel's own.
Origin = Literal["rows", "vector", "scalars", "computed"]


def count_users(graph: Graph) -> Counter[Tensor]:
    return Counter([*graph.results, *(each for node in graph.nodes for each in node.inputs)])


def _private(node: Tensor, users: Counter[Tensor]) -> list[Tensor]:
    """The inputs that have the node's shape, and no other user."""
    return [each for each in node.inputs if users[each] == 1 and each.shape == node.shape]


def merge_maps(graph: Graph) -> Graph:
    """A map takes in the last map that only it uses. The others stay, for their own sources to apply."""
    users, merged = count_users(graph), dict[Tensor, Tensor]()
    for node in graph.nodes:
        inputs = tuple(merged[each] for each in node.inputs)
        merged[node] = replace(node, inputs=inputs)
        private = [node.inputs.index(each) for each in _private(node, users) if isinstance(each.op, Map)]
        if isinstance(node.op, Map) and private:
            place, inner = private[-1], inputs[private[-1]]
            assert isinstance(inner.op, Map)
            joined = (*inputs[:place], *inputs[place + 1 :], *inner.inputs)
            names = [Expression.input(index) for index in range(len(joined))]
            taken_in = inner.op.expression.substitute(names[len(inputs) - 1 :])
            expression = node.op.expression.substitute([*names[:place], taken_in, *names[place:]])
            merged[node] = replace(node, op=Map(expression), inputs=joined)
    return replace(
        graph, result=merged[graph.result], other_results=tuple(map(merged.__getitem__, graph.other_results))
    )


def sources_of_maps(graph: Graph) -> dict[Tensor, Tensor]:
    """For each map that another node can apply as it stores its result, that node: the last that only the map uses."""
    users = count_users(graph)
    return {
        node: each
        for node in graph.nodes
        if isinstance(node.op, Map)
        for each in _private(node, users)
        if isinstance(each.op, Product | Filter | ClipNorm)
    }


def origin_of(given: Tensor, result: Tensor, computed: Tensor | None) -> Origin:
    """Of one input of the map `result`, in a kernel that computes the input `computed` itself."""
    if given is computed:
        return "computed"
    return "vector" if not given.axis else "rows" if given.shape == result.shape else "scalars"
