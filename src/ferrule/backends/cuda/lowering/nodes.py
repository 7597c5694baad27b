"""Which steps each op becomes."""

from __future__ import annotations

from typing import Any, assert_never

import numpy as np

from ferrule.backends.cuda.kernels import rowwise
from ferrule.backends.cuda.kernels.ends import End
from ferrule.backends.cuda.kernels.rowwise import Heads
from ferrule.backends.cuda.language import ceil_div, power_of_two
from ferrule.backends.cuda.lowering import caches, products, sequences
from ferrule.backends.cuda.lowering.listing import Listing, Sizes
from ferrule.backends.cuda.resident import Resident
from ferrule.backends.cuda.steps import Buffer, Threads
from ferrule.formats.decode import dequantize
from ferrule.graph import ops
from ferrule.graph.fusion import count_users, origin_of, sources_of_maps
from ferrule.graph.nodes import Graph, Tensor
from ferrule.graph.tables import pooled_rows


class Lowering(Listing):
    def __init__(self, graph: Graph, resident: Resident, sizes: Sizes) -> None:
        super().__init__(resident, sizes)
        self._made: dict[Tensor, Any] = {}  # a Buffer, but for a cache's write and a rope that is left to its user
        self._fused, users = sources_of_maps(graph), count_users(graph)
        attending = (node for node in graph.nodes if isinstance(node.op, ops.CacheWrite | ops.Attention))
        self._left_to_user = {node.inputs[0] for node in attending if users[node.inputs[0]] == 1}
        absorbed = set(self._fused.values())
        for node in graph.nodes:
            if node not in absorbed:
                y = Buffer("i32" if node.limit else "fp32", sizes.length(node.axis) * node.size)
                self._made[node] = self._lower(node, End(y, node.shape[-1] if node.shape else 1))
        self.results: list[Buffer] = [self._made[each] for each in graph.results]

    def _heads(self, node: Tensor) -> Heads:
        made = self._made[node]
        return made if isinstance(made, Heads) else Heads(made, node.shape[0], node.shape[1])

    def _lower(self, node: Tensor, end: End) -> Any:
        given = [self._made[each] for each in node.inputs if each is not self._fused.get(node)]
        y, rows = end.y, self.inner_rows(node) if node.size else 0
        match op := node.op:
            case ops.Input(name):
                self.feeds[y] = lambda _, inputs: inputs[name]
            case ops.Parameter(weight):
                return self.resident.array(node, lambda: np.resize(dequantize(weight.raw(), weight.type), node.shape))
            case ops.View():
                return given[0]
            case ops.Gather(table):
                products.decode_rows(self, self.resident.matrix(table), y, given[0])
            case ops.Select():
                chosen = self.fed(op, "i64", self.sizes.outputs, lambda batch, _: batch.output_rows)
                self.in_strips(rowwise.select_rows, self.sizes.outputs, End(y, node.size), *given, chosen)
            case ops.Pool(first):
                ranges = self.fed(
                    op, "i32", 2 * self.sizes.outputs, lambda batch, _: pooled_rows(batch, first).astype(np.int32)
                )
                items = self.sizes.outputs * ceil_div(node.size, rowwise.MIXED)
                self.add(rowwise.mean_rows, items, End(y, node.size), *given, ranges)
            case ops.Slice(start):
                self.in_strips(rowwise.slice_rows, rows, end, *given, start, node.inputs[0].shape[-1])
            case ops.Map(expression):
                source = self._fused.get(node)  # merging may have put a vector first
                own = source or next(each for each in node.inputs if each.axis and each.shape == node.shape)
                operands = tuple((origin_of(each, node, own), self._made.get(each)) for each in node.inputs)
                end = end._replace(then=expression, operands=operands)
                if source:
                    return self._lower(source, end)
                self.in_strips(rowwise.map_rows, rows, end, self._made[own], 1)
            case ops.MatMul() | ops.ExpertMatMul():
                products.product(self, node, op, end, *given)
            case ops.TopK():
                experts = node.inputs[0].size
                self.add(
                    rowwise.top_k, rows, end, *given, experts, threads=Threads(power_of_two(experts // 512, high=32))
                )
            case ops.Mix():
                counts = (each.size for each in node.inputs[1:])
                self.add(rowwise.mix, rows * ceil_div(end.width, rowwise.MIXED), end, *given, *counts)
            case ops.Norm():
                self.in_whole_rows(rows, end, *given, op)
            case ops.Rope():
                turned = caches.turned(self, node, op, given[0])
                if node in self._left_to_user:
                    return turned
                self.in_strips(rowwise.rope, rows, end, turned)
            case ops.CacheWrite(cache):
                return caches.write(self, cache, *map(self._heads, node.inputs))
            case ops.Attention():
                caches.attend(self, node, op, y, self._heads(node.inputs[0]), *given[1:])
            case ops.DeltaRule():
                sequences.delta_rule(self, node, end, given)
            case ops.Convolve() | ops.Filter():
                sequences.convolution(self, node, op, end, *given)
            case ops.ClipNorm():
                sequences.norm_over_clip(self, node, op, end, given[0])
            case ops.Lstm():
                sequences.lstm(self, node, op, end, given[0])
            case _:
                assert_never(op)
        return y
