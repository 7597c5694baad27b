"""Recipes choose the tensor types that llama-quantize chooses."""

import contextlib
import re
from collections import Counter

import pytest
from support.peer import run_llama_cpp
from support.samples import importance_for, llama_shapes

from ferrule import Error
from ferrule.convert.importance import read_importance
from ferrule.convert.plan import Request, make_plan
from ferrule.convert.source import open_source
from ferrule.formats.file_types import FILE_TYPES, file_type

SHAPES = {
    "tied": {"layers": 24},
    "grouped": {"layers": 18, "key_heads": 2, "tied": False},
    "narrow": {"layers": 30, "row": 640, "key_heads": 4},
    "very deep": {"layers": 80, "key_heads": 1, "tied": False},
    "four experts": {"layers": 9, "experts": 4, "tied": False},
    "eight experts": {"layers": 16, "experts": 8, "key_heads": 2, "tied": False},
}


def theirs(model, kind, imatrix):
    """The type of each tensor that changes, or None if llama-quantize wants importance data."""
    log = run_llama_cpp("llama-quantize", "--dry-run", *(["--imatrix", imatrix] if imatrix else []), model, kind).stderr
    if "will require an imatrix" in log:
        return None
    return {name: new.upper() for name, new in re.findall(r"\] (\S+) +- \[.* -> .*\((\w+)\)", log)}


def ours(source, kind, importance):
    with contextlib.suppress(Error):
        steps = make_plan(source, Request(kind, importance=importance)).steps
        return {step.name: step.type.name for step in steps if step.type is not source.stored[step.name].type}
    return None


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_recipe_equals_llama_quantize(tmp_path, shape, calibrated):
    model = llama_shapes(tmp_path / "model.gguf", **SHAPES[shape])
    imatrix = importance_for(model, tmp_path / "imatrix.gguf") if calibrated else None
    importance = imatrix and read_importance(imatrix)
    with open_source(model) as source:
        for kind in FILE_TYPES.values():
            if kind.rules is not None:
                assert ours(source, kind, importance) == theirs(model, kind, imatrix), kind


def test_q4_k_m_gives_half_of_the_sensitive_matrices_six_bits(tmp_path):
    with open_source(llama_shapes(tmp_path / "model.gguf", layers=24)) as source:
        types = ours(source, file_type("Q4_K_M"), None)
    assert Counter(types.values()) == {"Q4_K": 144, "Q6_K": 25}
    favoured = [layer for layer in range(24) if types[f"blk.{layer}.ffn_down.weight"] == "Q6_K"]
    assert favoured == [0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23]
