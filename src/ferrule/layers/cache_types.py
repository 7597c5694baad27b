"""Giving a model's caches another type than its layers chose."""

from dataclasses import replace

import numpy as np

from ferrule.formats.tensor_types import TensorType
from ferrule.graph import build, ops
from ferrule.graph.nodes import Tensor, in_order
from ferrule.layers.derived import constant

_MOST_TURNED = 64  # channels at a time


def with_cache_type(result: Tensor, kind: TensorType) -> Tensor:
    """A cache that is not causal lasts for only one step, and stays exact."""
    turn, changed = _turned if kind.quantized else lambda x: x, dict[Tensor, Tensor]()
    for node in in_order([result]):
        inputs = [changed[each] for each in node.inputs]
        match node.op, inputs:
            case ops.CacheWrite(cache), [k, v] if cache.causal:
                changed[node] = replace(node, op=ops.CacheWrite(replace(cache, type=kind)), inputs=(turn(k), turn(v)))
            case ops.Attention(_, scale), [q, Tensor(ops.CacheWrite(cache)), *_] if cache.causal:
                changed[node] = turn(replace(node, op=ops.Attention(cache, scale), inputs=(turn(q), *inputs[1:])))
            case _:
                changed[node] = replace(node, inputs=tuple(inputs))
    return changed[result]


def _turned(x: Tensor) -> Tensor:
    """By a Hadamard matrix, so that no channel stands out and rounding loses less. Turning twice undoes it."""
    size = min(x.shape[-1] & -x.shape[-1], _MOST_TURNED)
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    turned = build.matmul(build.view(x, x.size // size, size), constant(signs / size**0.5), round_activations=False)
    return build.view(turned, *x.shape)
