"""The CUDA back end."""

import math
from collections.abc import Sequence

from ferrule.backends.cuda.language import power_of_two
from ferrule.backends.cuda.lowering.caches import TILE_BYTES, head_bytes
from ferrule.backends.cuda.lowering.products import MANY_ROWS, MOST_UNPACKED
from ferrule.backends.cuda.machine import Machine
from ferrule.backends.cuda.program import CudaProgram, Workspace
from ferrule.backends.cuda.resident import UPLOAD_BYTES, Resident, matrix_bytes
from ferrule.backends.protocol import Memory, unusable_weight
from ferrule.graph import ops
from ferrule.graph.memory import activation_bytes, weight_bytes
from ferrule.graph.nodes import Graph, Tensor

_WIDEST_ROW = 1 << 17  # that a kernel holds whole


class CudaBackend:
    def __init__(self, machine: Machine, *, shares_memory: bool) -> None:
        self.machine, self.name, self.shares_memory = machine, machine.name, shares_memory

    def refusal(self, node: Tensor) -> str | None:
        match node.op:
            case ops.Attention(cache):
                if power_of_two(group := node.shape[0] // cache.heads, 16) * head_bytes(cache) > TILE_BYTES:
                    return f"{group} queries of {cache.key_width} values to a key head in {cache.type} are too many"
            case ops.Norm() | ops.TopK() | ops.Product() if node.inputs[0].shape[-1] > _WIDEST_ROW:
                return f"rows have {node.inputs[0].shape[-1]:,} values, and the limit is {_WIDEST_ROW:,}"
        return unusable_weight(node)

    def free_memory(self) -> int:
        return self.machine.free_memory()

    def memory(self, nodes: Sequence[Tensor], rows: int) -> Memory:
        weights = weight_bytes(nodes, matrix_bytes)
        sizes = [math.prod(node.op.weight.shape) for node in nodes if isinstance(node.op, ops.MatMul)]
        unpacked = 2 * sum(size for size in sizes if size <= MOST_UNPACKED) if rows > MANY_ROWS * 3 // 4 else 0
        # Rows are padded by up to a quarter and have rounded copies, and the whole is allocated with room to grow.
        working = (2 * activation_bytes(nodes, rows) + unpacked) * 5 // 4
        return Memory(weights, max(working, 6 * min(weights, UPLOAD_BYTES)))

    def compile(self, graph: Graph) -> CudaProgram:
        return self.compile_together([graph])[0]

    def compile_together(self, graphs: Sequence[Graph]) -> list[CudaProgram]:
        weights, workspace = Resident(self.machine), Workspace(self.machine, len(graphs))
        return [CudaProgram(graph, Resident(self.machine, weights), workspace) for graph in graphs]
