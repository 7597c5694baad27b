"""The CPU back end."""

from collections.abc import Sequence

from ferrule.backends.cpu.attention import MOST_GROUP_FLOATS
from ferrule.backends.cpu.program import CpuProgram, compile_programs
from ferrule.backends.protocol import Memory, unusable_weight
from ferrule.base.machine import free_memory, thread_count
from ferrule.graph import ops
from ferrule.graph.memory import activation_bytes, weight_bytes
from ferrule.graph.nodes import Graph, Tensor
from ferrule.jit import Target, default_target


class CpuBackend:
    name = "cpu"
    shares_memory = True

    def __init__(self, threads: int | None = None, target: Target | None = None) -> None:
        self.threads = thread_count(threads)
        self.target = target or default_target()

    def refusal(self, node: Tensor) -> str | None:
        if isinstance(node.op, ops.Attention):
            cache = node.op.cache
            if (floats := node.shape[0] // cache.heads * (cache.key_width + cache.value_width)) > MOST_GROUP_FLOATS:
                return f"a key head's queries span {floats:,} values, and the limit is {MOST_GROUP_FLOATS:,}"
        return unusable_weight(node)

    def free_memory(self) -> int:
        return free_memory()

    def memory(self, nodes: Sequence[Tensor], rows: int) -> Memory:
        return Memory(weight_bytes(nodes), 2 * activation_bytes(nodes, rows))  # with their rounded copies

    def compile(self, graph: Graph) -> CpuProgram:
        return self.compile_together([graph])[0]

    def compile_together(self, graphs: Sequence[Graph]) -> list[CpuProgram]:
        return compile_programs(graphs, self.target, self.threads)
