"""The language of recipes: which tensors get another type than their file's main one, and when."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto

from ferrule.formats.tensor_types import TENSOR_TYPES, TensorType


class Role(Flag):
    """What a matrix does in its model."""

    OUTPUT = auto()  # also an embedding table that doubles as the output
    EMBEDDING = auto()
    QUERY = auto()
    KEY = auto()
    VALUE = auto()  # also fused matrices that hold the values
    MERGE = auto()  # attention's output
    GATE = auto()
    UP = auto()
    DOWN = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Site:
    """All that a recipe may know about a matrix."""

    role: Role
    row: int  # weights a row
    layer: int
    layers: int
    in_expert: bool
    experts: int
    queries_per_key: int
    has_importance: bool


Condition = Callable[[Site], bool]


class Rule:
    """Matrices in any of these roles get the named type, if every condition holds."""

    def __init__(self, roles: Role, type: str, *conditions: Condition) -> None:
        self.roles, self.type, self.conditions = roles, TENSOR_TYPES[type], conditions

    def applies(self, site: Site) -> bool:
        return site.role in self.roles and all(condition(site) for condition in self.conditions)


def unless(condition: Condition) -> Condition:
    return lambda site: not condition(site)


def first(count: int) -> Condition:
    return lambda site: site.layer < count


def first_part(divisor: int) -> Condition:
    return lambda site: site.layer < site.layers // divisor


def inner(site: Site) -> bool:
    """Neither in the first eighth of the layers nor in the last."""
    return site.layers // 8 <= site.layer < site.layers * 7 // 8


def favoured(site: Site) -> bool:
    """Half of the layers: the outer ones, and every third of the inner ones."""
    return not inner(site) or (site.layer - site.layers // 8) % 3 == 2


def grouped(site: Site) -> bool:
    """So few key and value heads that more bits for them cost little."""
    return site.queries_per_key >= 4


def very_deep(site: Site) -> bool:
    """The shape of the 70-billion-weight models."""
    return site.layers == 80 and grouped(site)


def many_experts(site: Site) -> bool:
    return site.experts >= 4


def eight_experts(site: Site) -> bool:
    """Mixtral's shape, where attention is a small share of the weights."""
    return site.experts == 8


def in_expert(site: Site) -> bool:
    return site.in_expert


def calibrated(site: Site) -> bool:
    return site.has_importance


def whole_blocks(site: Site) -> bool:
    return site.row % 256 == 0


_NARROWER_BLOCKS = {
    wide: TENSOR_TYPES[narrow]
    for narrow, wides in {
        "Q4_0": "Q2_K Q3_K Q2_0 TQ1_0 TQ2_0",
        "IQ4_NL": "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_XS",
        "Q5_0": "Q4_K",
        "Q5_1": "Q5_K",
        "Q8_0": "Q6_K",
    }.items()
    for wide in wides.split()
}


def fitted(wanted: TensorType, row: int) -> TensorType:
    """`wanted`, or a type at least as precise if its blocks do not divide a row of that many weights."""
    candidates = wanted, _NARROWER_BLOCKS.get(wanted.name, wanted), TENSOR_TYPES["F16"]
    return next(kind for kind in candidates if row % kind.block_size == 0)
