"""File types. Each is a recipe that mixes tensor types, and the mixes are those that llama.cpp's users know."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ferrule.base.errors import unknown_name
from ferrule.formats.recipes import (
    Role,
    Rule,
    Site,
    calibrated,
    eight_experts,
    favoured,
    first,
    first_part,
    grouped,
    in_expert,
    inner,
    many_experts,
    unless,
    very_deep,
    whole_blocks,
)
from ferrule.formats.tensor_types import TENSOR_TYPES, TENSOR_TYPES_BY_ID, TensorType

OUTPUT, EMBEDDING, QUERY, KEY, VALUE, MERGE, GATE, UP, DOWN, OTHER = Role


@dataclass(frozen=True, eq=False)
class FileType:
    id: int
    name: str
    description: str
    main: TensorType
    rules: tuple[Rule, ...] | None  # the first that applies decides; None where files are read but not made

    def __repr__(self) -> str:
        return self.name

    def tensor_type(self, site: Site) -> TensorType:
        return next((rule.type for rule in self.rules or () if rule.applies(site)), self.main)

    def needs_importance(self, kind: TensorType) -> bool:
        """Whether a layer's matrix of that type is useless without importance data."""
        return kind.name in _NEED_IMPORTANCE or (self.name, kind.name) == ("Q2_K_S", "Q2_K")


_NEED_IMPORTANCE = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"}

# Parts that several recipes share
_OUTPUT = Rule(OUTPUT, "Q6_K")
_SMALL_OUTPUT = (Rule(OUTPUT, "Q5_K", whole_blocks), _OUTPUT)
_USUAL = (_OUTPUT, Rule(KEY | VALUE, "Q8_0", eight_experts))
_EXPERTS_MERGE = Rule(MERGE, "Q5_K", eight_experts)
_DEEP_VALUE = Rule(VALUE, "Q5_K", very_deep)
_GROUPED_VALUE = Rule(VALUE, "Q4_K", grouped)
_MIDDLING = (*_USUAL, _EXPERTS_MERGE, _DEEP_VALUE)


def _two_bits(name: str, *more: Rule) -> tuple[Rule, ...]:
    """The recipes of about two bits and fewer, whose most sensitive matrices get the named type."""
    return (
        *_SMALL_OUTPUT,
        _GROUPED_VALUE,
        _EXPERTS_MERGE,
        Rule(VALUE, "Q4_K", many_experts),
        Rule(KEY, "Q4_K", eight_experts),
        Rule(EMBEDDING | VALUE, name),
        Rule(DOWN, name, first_part(8)),
        *more,
    )


_IQ1 = _two_bits("Q2_K", Rule(MERGE, "IQ2_XXS"))
_IQ2_SMALLER = _two_bits("Q2_K")
_IQ2_LARGER = _two_bits("IQ3_S", Rule(MERGE, "IQ3_S"))
_IQ3_XXS = (
    *_SMALL_OUTPUT,
    *_MIDDLING,
    _GROUPED_VALUE,
    Rule(EMBEDDING | MERGE, "IQ3_S"),
    Rule(QUERY | KEY, "IQ2_S"),
    Rule(VALUE, "IQ3_S", unless(calibrated)),
    Rule(DOWN, "Q4_K", unless(calibrated), first_part(8)),
    Rule(DOWN, "Q3_K", unless(calibrated)),
)
_IQ3_XS = (*_MIDDLING, _GROUPED_VALUE, Rule(QUERY | KEY, "IQ3_XXS"), Rule(GATE | UP, "IQ3_XXS", inner))
_IQ3_M = (
    *_MIDDLING,
    Rule(VALUE | MERGE, "Q4_K"),
    Rule(DOWN, "Q4_K", first_part(8)),
    Rule(DOWN, "Q4_K", eight_experts, favoured),
)
_IQ4 = (*_USUAL, _EXPERTS_MERGE, Rule(VALUE, "Q5_K", grouped), Rule(DOWN, "Q5_K", unless(calibrated), first_part(8)))
_Q2_K_S = (*_USUAL, _DEEP_VALUE, _GROUPED_VALUE, Rule(DOWN, "Q4_K", first_part(8)))
_Q2_K = (*_MIDDLING, _GROUPED_VALUE, Rule(VALUE | MERGE | DOWN, "Q3_K"))
_Q3_K_M = (
    *_MIDDLING,
    Rule(VALUE, "Q5_K", first(2)),
    Rule(DOWN, "Q5_K", first_part(16)),
    Rule(VALUE | MERGE | DOWN, "Q4_K"),
)
_Q3_K_L = (*_USUAL, Rule(VALUE | DOWN, "Q5_K"), Rule(MERGE, "Q5_K", unless(eight_experts)))
_Q4_K_S = (*_MIDDLING, Rule(VALUE, "Q5_K", first(4)), Rule(DOWN, "Q5_K", first_part(8)))
_Q5_K_M = (*_USUAL, Rule(VALUE | DOWN, "Q6_K", favoured))
_Q4_K_M = (*_Q5_K_M, _EXPERTS_MERGE, _DEEP_VALUE)
_TERNARY = (*_USUAL, Rule(EMBEDDING, "Q4_K"))


def _row(id: int, name: str, main: str, rules: tuple[Rule, ...] | None, description: str = "") -> FileType:
    return FileType(id, name, description or name, TENSOR_TYPES[main], rules)


# Of those that share a main type, the first is the one that is guessed.
_ALL = (
    _row(0, "F32", "F32", (), "all F32"),
    _row(1, "F16", "F16", ()),
    _row(32, "BF16", "BF16", ()),
    _row(7, "Q8_0", "Q8_0", ()),
    _row(18, "Q6_K", "Q6_K", _USUAL),
    _row(17, "Q5_K_M", "Q5_K", _Q5_K_M, "Q5_K - Medium"),
    _row(16, "Q5_K_S", "Q5_K", _USUAL, "Q5_K - Small"),
    _row(9, "Q5_1", "Q5_1", _USUAL),
    _row(8, "Q5_0", "Q5_0", (*_USUAL, Rule(DOWN, "Q5_1", calibrated, first_part(8)))),
    _row(15, "Q4_K_M", "Q4_K", _Q4_K_M, "Q4_K - Medium"),
    _row(14, "Q4_K_S", "Q4_K", _Q4_K_S, "Q4_K - Small"),
    _row(3, "Q4_1", "Q4_1", _USUAL),
    _row(2, "Q4_0", "Q4_0", (*_USUAL, Rule(DOWN, "Q4_1", calibrated, first_part(8)))),
    _row(25, "IQ4_NL", "IQ4_NL", _IQ4, "IQ4_NL - 4.5 bpw"),
    _row(30, "IQ4_XS", "IQ4_XS", _IQ4, "IQ4_XS - 4.25 bpw"),
    _row(12, "Q3_K_M", "Q3_K", _Q3_K_M, "Q3_K - Medium"),
    _row(13, "Q3_K_L", "Q3_K", _Q3_K_L, "Q3_K - Large"),
    _row(11, "Q3_K_S", "Q3_K", _MIDDLING, "Q3_K - Small"),
    _row(26, "IQ3_S", "IQ3_S", (*_MIDDLING, _GROUPED_VALUE), "IQ3_S - 3.4375 bpw"),
    _row(27, "IQ3_M", "IQ3_S", _IQ3_M, "IQ3_S mix - 3.66 bpw"),
    _row(22, "IQ3_XS", "IQ3_S", _IQ3_XS, "IQ3_XS - 3.3 bpw"),
    _row(23, "IQ3_XXS", "IQ3_XXS", _IQ3_XXS, "IQ3_XXS - 3.0625 bpw"),
    _row(10, "Q2_K", "Q2_K", _Q2_K, "Q2_K - Medium"),
    _row(21, "Q2_K_S", "Q2_K", _Q2_K_S, "Q2_K - Small"),
    _row(29, "IQ2_M", "IQ2_S", _IQ2_LARGER, "IQ2_M - 2.7 bpw"),
    _row(20, "IQ2_XS", "IQ2_XS", _IQ2_SMALLER, "IQ2_XS - 2.3125 bpw"),
    _row(28, "IQ2_S", "IQ2_XS", _IQ2_LARGER, "IQ2_S - 2.5 bpw"),
    _row(19, "IQ2_XXS", "IQ2_XXS", _IQ2_SMALLER, "IQ2_XXS - 2.0625 bpw"),
    _row(31, "IQ1_M", "IQ1_M", _IQ1, "IQ1_M - 1.75 bpw"),
    _row(24, "IQ1_S", "IQ1_S", _IQ1, "IQ1_S - 1.5625 bpw"),
    _row(37, "TQ2_0", "TQ2_0", _TERNARY, "TQ2_0 - 2.06 bpw ternary"),
    _row(36, "TQ1_0", "TQ1_0", _TERNARY, "TQ1_0 - 1.69 bpw ternary"),
    _row(41, "Q2_0", "Q2_0", _TERNARY),
    _row(40, "Q1_0", "Q1_0", _USUAL),
    _row(38, "MXFP4_MOE", "MXFP4", (Rule(~Role(0), "Q8_0", unless(in_expert)),), "MXFP4 MoE"),
    _row(39, "NVFP4", "NVFP4", None),
    _row(42, "F8_E4M3", "F8_E4M3", None),
)
FILE_TYPES = {kind.name: kind for kind in _ALL}
FILE_TYPES_BY_ID = {kind.id: kind for kind in _ALL}
WITHDRAWN_FILE_TYPES = {4: "Q4_1_SOME_F16", 5: "Q4_2", 6: "Q4_3", 33: "Q4_0_4_4", 34: "Q4_0_4_8", 35: "Q4_0_8_8"}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
_GUESSED = 1024  # a flag that llama.cpp can leave on an id


def file_type(name: str | FileType) -> FileType:
    """The type of that name, in any letter case."""
    if isinstance(name, FileType):
        return name
    upper = str(name).strip().upper()
    if kind := FILE_TYPES.get(ALIASES.get(upper, upper)):
        return kind
    raise unknown_name("file type", str(name), FILE_TYPES)


def identify(stated: object, tensors: Iterable[tuple[int, int]]) -> tuple[FileType | None, str]:
    """A file's type and its description, from general.file_type or else each tensor's type id and size in weights."""
    if type(stated) is int:
        if kind := FILE_TYPES_BY_ID.get(stated & ~_GUESSED):
            return kind, kind.description + " (guessed)" * bool(stated & _GUESSED)
        withdrawn = WITHDRAWN_FILE_TYPES.get(stated)
        return None, f"unknown ({stated}: the withdrawn {withdrawn})" if withdrawn else f"unknown ({stated})"
    weights = Counter[int]()
    for type_id, size in tensors:
        weights[type_id] += size
    commonest = TENSOR_TYPES_BY_ID.get(weights.most_common(1)[0][0]) if weights else None
    guess = next((kind for kind in _ALL if kind.main is commonest), None)
    return guess, f"{guess.description} (guessed)" if guess else "unknown"
