"""A new model is one file, and a new format is one description and a row for its encoder."""

import functools
import re
import sys
from pathlib import Path

import pytest
from support.backends import DEVICES
from support.families import seeded
from support.graphs import StoredWeight, check_against_reference, normal, one_run
from support.models import decibels, expected_logits, random_ids

import ferrule
from ferrule.backends.cpu.backend import CpuBackend
from ferrule.formats.description import Weight, block_format, u8, u16
from ferrule.formats.encoders.efforts import EFFORTS
from ferrule.formats.tensor_types import TensorType
from ferrule.graph import build
from ferrule.models import language, registry


def test_the_guides_model_runs_from_its_one_file(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[1] / "docs" / "adding-a-model.md").read_text(encoding="utf-8")
    (tmp_path / "olmo2.py").write_text(re.search(r"(?s)```python\n(.*?)```", guide)[1], encoding="utf-8")
    monkeypatch.setattr(language, "__path__", [*language.__path__, str(tmp_path)])
    monkeypatch.setattr(registry, "_families", functools.cache(registry._families.__wrapped__))
    model, ids = seeded(tmp_path / "checkpoint", "olmo2", {}), random_ids(20)
    logits = ferrule.LLM(f"{tmp_path / 'checkpoint'}:F32", "reference").logits(ids)
    del sys.modules[f"{language.__name__}.olmo2"]
    assert decibels(expected_logits(model, ids), logits) > 90


@block_format(32, low=u8[16], high=u8[8], d=u16)
def six_bits(block, i):
    code = block.low.bits(i, width=4, run=8) | block.high.bits(i, width=2, run=4) << 4
    return Weight(code=code - 32, scale=block.d.real)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_format_that_nothing_else_knows_is_encoded_and_multiplied(monkeypatch, device):
    backend, kind = CpuBackend(1) if device == "cpu" else DEVICES[device].open(), TensorType(999, "SIX_BITS", six_bits)
    monkeypatch.setitem(EFFORTS, kind.name, EFFORTS["Q5_0"])
    values = normal(37, 64)
    weight = StoredWeight(kind, values.shape, ferrule.quantize(values, kind, threads=1))
    assert decibels(values, ferrule.dequantize(weight.raw(), kind)) > 31  # five bits give about 27
    for rows, rounded, tolerance in ((1, True, 2e-2), (9, False, 1e-5)):
        product = build.matmul(build.floats("x", 64), weight, round_activations=rounded)
        check_against_reference(backend, product, one_run(rows), tolerance, x=normal(rows, 64, seed=1))
