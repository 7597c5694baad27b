"""A graph cut into the pieces that QNN compiles."""

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.backends.qnn.target import Target
from ferrule.backends.qnn.tensor_types import matrix_bytes
from ferrule.graph import ops
from ferrule.graph.nodes import Graph, Tensor, in_order
from ferrule.graph.ops import Axis

# An ONNX model and a context binary each end at 2 GB, and compiling takes several times a segment's weights.
SEGMENT_BYTES, MOST_MATRIX_BYTES = 512 << 20, 1536 << 20


@dataclass(frozen=True, eq=False)
class Segment:
    nodes: Sequence[Tensor]
    results: Sequence[Tensor]
    axis: Axis  # the rows that it computes

    @property
    def attends(self) -> bool:
        return any(isinstance(node.op, ops.Attention) for node in self.nodes)


def on_host(node: Tensor) -> bool:
    """Rows of a table are looked up in the file. In a graph, the table would be widened and held once a shape."""
    return isinstance(node.op, ops.Input | ops.Gather)


def operands(node: Tensor) -> list[Tensor]:
    """Attention takes its own rows' keys and values directly. They reach the cache after the step."""
    return [x for each in node.inputs for x in (each.inputs if isinstance(each.op, ops.CacheWrite) else [each])]


def segments(graph: Graph, target: Target, most_bytes: int) -> list[Segment]:
    """What follows the last attention and is wanted for only some rows, above all the logits, has its own."""
    computed = [n for n in graph.nodes if n.axis and not on_host(n) and not isinstance(n.op, ops.CacheWrite)]
    every_row = set(in_order(n for n in computed if n.axis is Axis.ROWS or isinstance(n.op, ops.Attention)))
    groups: list[tuple[list[Tensor], Axis]] = []
    for axis in (Axis.ROWS, Axis.OUTPUTS):
        room, own = 0, list[Tensor]()
        for node in (each for each in computed if (each in every_row) == (axis is Axis.ROWS)):
            size = matrix_bytes(node.op.weight, target) if isinstance(node.op, ops.Product) else 0
            if not own or (size and size > room):
                room, own = most_bytes, []
                groups.append((own, axis))
            own.append(node)
            room -= size
    wanted = {*graph.results, *(x for n in graph.nodes if isinstance(n.op, ops.CacheWrite) for x in n.inputs)}
    result = []
    for nodes, axis in reversed(groups):
        result.append(Segment(nodes, [node for node in nodes if node in wanted], axis))
        wanted.update(x for node in nodes for x in operands(node))
    return result[::-1]
