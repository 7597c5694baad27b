"""What nodes take in memory, and sharing one stretch of it among buffers that are never needed at the same time."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Axis, Parameter, Weight

USUAL_OUTPUTS = 64  # in a step: a row or a short draft for each running sequence

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    first: int  # the step that writes it
    last: int  # the last step that reads it
    size: int


def plan_memory(buffers: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the size of the whole. A buffer takes the lowest gap that it fits in."""
    offsets: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last step
    total = 0
    for key, life in sorted(buffers.items(), key=lambda pair: pair[1].first):
        live = sorted(each for each in live if each[2] >= life.first)
        offset = 0
        for start, end, _ in live:
            if start - offset >= life.size:
                break
            offset = max(offset, end)
        offsets[key] = offset
        live.append((offset, offset + life.size, life.last))
        total = max(total, offset + life.size)
    return offsets, total


def stored_bytes(weight: Weight) -> int:
    return weight.type.row_bytes(math.prod(weight.shape))


def weight_bytes(nodes: Sequence[Tensor], size: Callable[[Weight], int] = stored_bytes) -> int:
    """Parameters in float32, and each other weight once, in the `size` that a back end gives it."""
    vectors = {node for node in nodes if isinstance(node.op, Parameter)}
    matrices = {weight for node in nodes if node not in vectors and (weight := node.weight)}
    return sum(4 * node.size for node in vectors) + sum(map(size, matrices))


def activation_bytes(nodes: Sequence[Tensor], rows: int) -> int:
    """The most that is held at once, if the nodes run in this order and in 32 bits."""
    lengths = {Axis.ROWS: rows, Axis.OUTPUTS: min(rows, USUAL_OUTPUTS), None: 0}
    first = {node: index for index, node in enumerate(nodes)}
    last = dict.fromkeys(nodes, len(nodes)) | {each: first[node] for node in nodes for each in node.inputs}
    lives = {node: Lifetime(first.get(node, 0), end, 4 * node.size * lengths[node.axis]) for node, end in last.items()}
    return plan_memory(lives)[1]
