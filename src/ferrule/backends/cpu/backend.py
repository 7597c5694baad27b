"""The CPU back end."""

from ferrule.backends.cpu.program import CpuProgram
from ferrule.base.machine import free_memory, thread_count
from ferrule.formats.reals import REAL_TYPES
from ferrule.graph import ops
from ferrule.graph.nodes import Graph, Tensor
from ferrule.jit import Target, default_target, shared_pool


class CpuBackend:
    name = "cpu"

    def __init__(self, threads: int | None = None, target: Target | None = None) -> None:
        self.threads = thread_count(threads)
        self.target = target or default_target()

    def refusal(self, node: Tensor) -> str | None:
        match node.op:
            case ops.MatMul(weight) | ops.Gather(weight) if not (weight.type.quantized or weight.type in REAL_TYPES):
                return f"{weight.name} is stored as {weight.type.name}, which is not a type for weights"
        return None

    def free_memory(self) -> int:
        return free_memory()

    def compile(self, graph: Graph) -> CpuProgram:
        return CpuProgram(graph, self.target, shared_pool(self.threads))
