"""What a graph's signal ops ask of the runs that it is given."""

import math
from dataclasses import dataclass
from fractions import Fraction

from ferrule.graph import ops
from ferrule.graph.nodes import Graph, Tensor


def surplus(x: Tensor) -> int:
    """How many steps a signal has beyond its share of the rows that are not padding. It may be negative."""
    rows, node = Fraction(0), x
    while node.inputs:
        if isinstance(node.op, ops.Convolve | ops.Filter):
            rows += Fraction(node.op.window.growth, node.shape[0])
        node = next(each for each in node.inputs if each.axis)
    return int(rows * x.shape[0])


def opening_rows(node: Tensor) -> int:
    """The least in a causal signal's first run, unless it is the last: a mirrored edge looks ahead."""
    if isinstance(node.op, ops.Convolve | ops.Filter) and node.op.window.edges == "reflect":
        return node.op.window.before // node.inputs[0].shape[0] + 1
    return 1


@dataclass(frozen=True)
class Needs:
    """All in rows."""

    causal: bool  # if not, each run is a whole signal
    margin: float  # the furthest that a result depends on the input, to either side; perhaps infinite
    spare: int  # rows of padding, for signals that grow
    opening: int  # the greatest `opening_rows`

    @staticmethod
    def of(graph: Graph) -> "Needs":
        causal, spare, opening = True, 0, max(map(opening_rows, graph.nodes))
        margins: dict[Tensor, float | Fraction] = {}
        for node in graph.nodes:
            margins[node] = max((margins[each] for each in node.inputs), default=0)
            match op := node.op:
                case ops.Convolve(window=window) | ops.Filter(window):
                    steps = node.inputs[0].shape[0]
                    margins[node] += Fraction(max(window.before, window.after + window.stride), steps)
                    causal, spare = causal and not window.after, max(spare, window.growth > 0)
                case ops.Attention() | ops.ClipNorm() | ops.Lstm():
                    margins[node] = math.inf
                    causal &= op.cache.causal if isinstance(op, ops.Attention) else isinstance(op, ops.Lstm)
        margin = margins[graph.result]
        return Needs(causal, math.inf if margin == math.inf else math.ceil(margin), int(spare), opening)
