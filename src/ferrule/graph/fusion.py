"""Joining nodes, so that fewer results pass through memory."""

from collections import Counter
from dataclasses import replace

from ferrule.graph.expression import Expression
from ferrule.graph.nodes import Graph, Tensor
from ferrule.graph.ops import ClipNorm, Filter, Map, Product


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
