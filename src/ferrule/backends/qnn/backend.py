"""The QNN back end."""

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.backends.protocol import Memory, unusable_weight
from ferrule.backends.qnn import caches, shapes
from ferrule.backends.qnn.package import Package
from ferrule.backends.qnn.program import QnnProgram
from ferrule.backends.qnn.segments import MOST_MATRIX_BYTES, SEGMENT_BYTES
from ferrule.backends.qnn.target import Target
from ferrule.backends.qnn.tensor_types import matrix_bytes
from ferrule.base.machine import free_memory
from ferrule.graph import ops
from ferrule.graph.memory import activation_bytes
from ferrule.graph.nodes import Graph, Tensor
from ferrule.graph.signals import opening_rows, surplus

_WHOLE = "needs a whole sequence of any length, and QNN's shapes are fixed"


@dataclass(frozen=True)
class QnnBackend:
    target: Target
    package: Package | None = None
    segment_bytes: int = SEGMENT_BYTES
    shares_memory = True

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def longest_context(self) -> int:
        return self.package.context if self.package else shapes.LONGEST_CONTEXT

    def refusal(self, node: Tensor) -> str | None:
        match node.op:
            case ops.TopK() | ops.ExpertMatMul() | ops.Mix():
                return "QNN cannot choose experts as it runs"
            case ops.DeltaRule() | ops.Lstm():
                return "QNN has no loop for a recurrence"
            case ops.Pool() | ops.ClipNorm():
                return f"a mean over a sequence {_WHOLE}"
            case ops.CacheWrite(cache) | ops.Attention(cache) if not cache.causal:
                return f"attention in both directions {_WHOLE}"
            case ops.CacheWrite(cache) | ops.Attention(cache) if cache.type.quantized:
                return f"QNN cannot attend to a cache in {cache.type.name}"
            case ops.Convolve(window=window) | ops.Filter(window) if (
                window.after or window.growth or window.before < 0 or surplus(node.inputs[0])
            ):
                return f"a convolution that is not causal {_WHOLE}"
            case ops.Product(weight) if (size := matrix_bytes(weight, self.target)) > MOST_MATRIX_BYTES:
                return f"{weight.name} would take {size / 1e9:.1f} GB, which is too much for one of QNN's graphs"
        if opening_rows(node) > shapes.ROW_COUNTS[-1]:
            return f"a convolution mirrors more than the {shapes.ROW_COUNTS[-1]} rows of a step"
        if len(node.shape) > 3:
            return "QNN's tensors have at most four axes"
        return unusable_weight(node)

    def free_memory(self) -> int:
        return free_memory()

    def memory(self, nodes: Sequence[Tensor], rows: int) -> Memory:
        """Each shape has its own copy of the matrices. A layer's lane counts with them, since it is the layer's own."""
        sizes, real = shapes.row_counts(nodes), self.target.real.itemsize
        matrices = {node.op.weight for node in nodes if isinstance(node.op, ops.Product)}
        copy = sum(matrix_bytes(each, self.target) for each in matrices)
        copy += sum(node.size * real for node in nodes if isinstance(node.op, ops.Parameter))
        lanes = scores = 0
        for node in nodes:
            if isinstance(node.op, ops.CacheWrite):
                lanes += caches.lane_tokens(node.op.cache, self.longest_context) * sum(x.size for x in node.inputs)
            elif isinstance(node.op, ops.Attention):
                scores = max(scores, node.shape[0] * caches.lane_tokens(node.op.cache, self.longest_context))
        working = activation_bytes(nodes, sizes[-1]) + 3 * scores * sizes[-1] * real
        return Memory(len(sizes) * copy + lanes * real, working)

    def compile(self, graph: Graph) -> QnnProgram:
        return QnnProgram(graph, self.target, self.package, self.segment_bytes)


class AbsentNpu(QnnBackend):
    """One that a package is compiled for. This machine's memory says nothing about that one's."""

    shares_memory = False

    def free_memory(self) -> int:
        return 1 << 60
