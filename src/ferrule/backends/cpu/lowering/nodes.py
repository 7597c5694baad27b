"""Which steps each op becomes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cpu import rowwise
from ferrule.backends.cpu.elementwise import Elementwise
from ferrule.backends.cpu.lowering import products, sequences
from ferrule.backends.cpu.lowering.caches import Caches
from ferrule.backends.cpu.lowering.listing import End, Listing
from ferrule.backends.cpu.steps import Buffer
from ferrule.formats.decode import dequantize
from ferrule.graph import ops
from ferrule.graph.batch import Batch
from ferrule.graph.fusion import origin_of, sources_of_maps
from ferrule.graph.nodes import Graph, Inputs, Tensor
from ferrule.graph.ops import Axis
from ferrule.graph.tables import pooled_rows
from ferrule.jit import Target

_LARGE_BYTES = 256 << 20


class Lowering(Listing):
    def __init__(self, graph: Graph, target: Target, everything: Sequence[Tensor]) -> None:
        """`everything` is the nodes of all the graphs whose panels lie together, this one's included."""
        matrices = {node.op.weight for node in everything if isinstance(node.op, ops.Product)}
        super().__init__(target, sum(each.type.row_bytes(math.prod(each.shape)) for each in matrices) > _LARGE_BYTES)
        self.caches = Caches(self)
        self._buffers: dict[Tensor, Buffer] = {}
        self._multiplied = {node.op.weight for node in everything if isinstance(node.op, ops.MatMul)}
        self._fused = sources_of_maps(graph)
        absorbed = set(self._fused.values())
        for node in graph.nodes:
            if node not in absorbed:
                self._buffers[node] = self._lower(node, End(Buffer(node.axis, 4 * node.size)))
        self.results = [self._buffers[each] for each in graph.results]

    def _lower(self, node: Tensor, end: End) -> Buffer:
        y, axis = end.y, node.axis or Axis.ROWS
        given = [self._buffers[each] for each in node.inputs if each is not self._fused.get(node)]
        width = node.shape[-1] if node.shape else 1
        match op := node.op:
            case ops.Input(name):
                self.feeds[y] = lambda _, inputs: inputs[name]
            case ops.Parameter(weight):
                self.arrays[y] = np.resize(dequantize(weight.raw(), weight.type), width)
            case ops.View():
                return given[0]
            case ops.Gather(table):
                products.gather(self, table, given[0], y, in_panels=table in self._multiplied)
            case ops.Select():
                chosen = self.fed("output rows", Buffer(Axis.OUTPUTS, 8), lambda batch, _: batch.output_rows)
                self.rowwise(rowwise.select_rows, y, [*given, chosen], node.size)
            case ops.Pool(first):
                ranges = self.fed(op, Buffer(Axis.OUTPUTS, 16), lambda batch, _: pooled_rows(batch, first))
                self.rowwise(rowwise.mean_rows, y, [*given, ranges], node.size)
            case ops.Slice(start):
                self.rowwise(rowwise.slice_rows, y, [*given, start], width, stride=node.inputs[0].shape[-1])
            case ops.Map(expression):
                source = self._fused.get(node)
                function = Elementwise(expression, tuple(origin_of(each, node, source) for each in node.inputs))
                if source:
                    self._lower(source, End(y, function, given))
                else:
                    self.rowwise(rowwise.map_rows, y, given, width, function=function)
            case ops.MatMul():
                products.product(self, op, end, given[0])
            case ops.TopK():
                self.rowwise(rowwise.top_k, y, given, width, experts=node.inputs[0].size)
            case ops.ExpertMatMul():
                products.expert_product(self, op, end, *given)
            case ops.Mix():
                self.rowwise(rowwise.mix, y, given, width, experts=node.inputs[1].size, chosen=node.inputs[2].size)
            case ops.Norm(epsilon, centred):
                self.rowwise(rowwise.norm, y, given, width, epsilon=epsilon, centred=centred)
            case ops.Rope(frequencies, interleaved):
                turns = self.fed((op, axis), Buffer(axis, 8 * len(frequencies)), partial(_turns, op, axis))
                constants = {"heads": node.shape[0], "pairs": len(frequencies), "interleaved": interleaved}
                self.rowwise(rowwise.rope, y, [*given, turns], node.size, **constants)
            case ops.CacheWrite(cache):
                self.caches.write(cache, y, *given)
            case ops.Attention():
                self.caches.attend(op, node.shape[0], y, *given)
            case ops.DeltaRule():
                sequences.delta_rule(self, node, y, given)
            case ops.Convolve() | ops.Filter():
                sequences.convolution(self, node, op, end, *given)
            case ops.ClipNorm():
                sequences.norm_over_clip(self, node, op, end, given[0])
            case ops.Lstm(weight):
                sequences.lstm(self, node, weight, y, given[0])
            case _:
                assert_never(op)
        return y


def _turns(op: ops.Rope, axis: Axis, batch: Batch, _: Inputs) -> NDArray[np.complex64]:
    return batch.turns(op, axis).astype(np.complex64)
