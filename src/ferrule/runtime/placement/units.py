"""A graph, cut into the pieces that can go to different devices. The names of its weights tell the layers apart."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from ferrule.graph import ops
from ferrule.graph.nodes import Graph, Tensor, in_order, piece_bytes
from ferrule.graph.ops import Store
from ferrule.graph.signals import surplus

INPUT, OUTPUT, WHOLE = "input", "output", "all"
_LAYER = re.compile(r"(.*\.\D?\d+)\.(ffn)?")  # blk.3.attn_q.weight, blk.3.ffn_up.weight, enc.l3.conv.w


class _Stage(IntEnum):
    MIXER = 0
    FEED_FORWARD = 1
    EXPERTS = 2
    AFTER_EXPERTS = 3


_ROLES = {_Stage.FEED_FORWARD: "feed-forward", _Stage.EXPERTS: "experts", _Stage.AFTER_EXPERTS: "residual"}


class _Rank(NamedTuple):
    """No node's is lower than that of an input, so units can run in this order."""

    layer: float  # 0 for the input, and infinite for the output
    stage: _Stage = _Stage.MIXER


@dataclass(frozen=True, eq=False)
class Unit:
    layers: tuple[str, ...]  # several, if they cannot be parted
    role: str  # within its layer, or "" if it is all of it
    nodes: list[Tensor]  # in order, with their parameters and without the graph's inputs

    @property
    def name(self) -> str:
        return f"{' to '.join(dict.fromkeys((self.layers[0], self.layers[-1])))} {self.role}".strip()

    @cached_property
    def piece_bytes(self) -> dict[Store, int]:
        return piece_bytes(self.nodes)

    @cached_property
    def is_light(self) -> bool:
        """Whether it does too little to be worth a trip to a device."""
        return not any(isinstance(node.op, ops.Product | ops.Attention | ops.SignalOp) for node in self.nodes)


def is_leaf(node: Tensor) -> bool:
    """Inputs and parameters belong to every part that reads them."""
    return not node.inputs


def units_of(graph: Graph) -> list[Unit]:
    ranks, names = _ranks(graph)
    groups = defaultdict[_Rank, list[Tensor]](list)
    for node, rank in ranks.items():
        groups[rank] += [*(each for each in node.inputs if isinstance(each.op, ops.Parameter)), node]
    bonds, runs = list(_bonds(graph, ranks)), list[list[_Rank]]()
    for rank in sorted(groups):
        if not any(first < rank <= last for first, last in bonds):
            runs.append([])
        runs[-1].append(rank)
    units = []
    for run in runs:
        layers = tuple(dict.fromkeys(names[rank.layer] for rank in run))
        nodes = list(dict.fromkeys(node for rank in run for node in groups[rank]))
        alone = len(run) > 1 or sum(rank.layer == run[0].layer for rank in groups) == 1
        units.append(Unit(layers, "" if alone else _role(run[0].stage, nodes), nodes))
    return units


def layers_of(graph: Graph) -> dict[Tensor, float]:
    """In order, each node but the leaves, with its layer's number: 0 for the input, and infinite for the output."""
    return {node: rank.layer for node, rank in _ranks(graph)[0].items()}


def _ranks(graph: Graph) -> tuple[dict[Tensor, _Rank], dict[float, str]]:
    """A node belongs to the layer that its weights name, or else to the latest that it depends on."""
    named = {node: list(_weight_names(node)) for node in graph.nodes if not is_leaf(node)}
    layered = {node: found for node, names in named.items() for found in map(_LAYER.match, names) if found}
    before_output = set(in_order(layered))
    numbers, ranks = dict[str, int](), dict[Tensor, _Rank]()
    for node, names in named.items():
        least = [_Rank(0), *(_after(each, ranks[each]) for each in node.inputs if each in ranks)]
        if found := layered.get(node):
            least.append(_Rank(numbers.setdefault(found[1], len(numbers) + 1), _Stage(bool(found[2]))))
        elif names and layered and node not in before_output:
            least.append(_Rank(math.inf))
        rank = max(least)
        ranks[node] = max(rank, _Rank(rank.layer, _Stage.EXPERTS)) if isinstance(node.op, ops.TopK) else rank
    return ranks, {0: INPUT if layered else WHOLE, math.inf: OUTPUT} | {index: name for name, index in numbers.items()}


def _weight_names(node: Tensor) -> Iterator[str]:
    """Of those that come from a file. A constant's has no dot."""
    weights = (each.weight for each in (node, *filter(is_leaf, node.inputs)))
    return (weight.name for weight in weights if weight and "." in weight.name)


def _after(node: Tensor, rank: _Rank) -> _Rank:
    return _Rank(rank.layer, _Stage.AFTER_EXPERTS) if isinstance(node.op, ops.Mix) else rank


def _bonds(graph: Graph, ranks: dict[Tensor, _Rank]) -> Iterator[tuple[_Rank, _Rank]]:
    """Stretches that no cut may cross: from a cache to its readers, and along a signal that has outgrown its rows."""
    grows = any(isinstance(node.op, ops.Convolve | ops.Filter) and node.op.window.growth for node in graph.nodes)
    for node, rank in ranks.items():
        for given in itertools.filterfalse(is_leaf, node.inputs):
            if ranks[given] < rank and (isinstance(given.op, ops.CacheWrite) or (grows and surplus(given))):
                yield _Rank(ranks[given].layer), _Rank(rank.layer, _Stage.AFTER_EXPERTS)


def _role(stage: _Stage, nodes: Sequence[Tensor]) -> str:
    if stage is not _Stage.MIXER:
        return _ROLES[stage]
    if any(isinstance(node.op, ops.Attention) for node in nodes):
        return "attention"
    return "recurrence" if any(isinstance(node.op, ops.DeltaRule) for node in nodes) else "convolution"
