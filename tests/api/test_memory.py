"""Getting by with less memory."""

import os
import shutil

import numpy as np
import pytest
from support.models import PROSE, SMOL, random_ids

import ferrule
from ferrule.backends.cpu.matmul import panel_file, panels
from ferrule.base.files import home


@pytest.fixture
def short_of_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(panels, "free_memory", lambda: 0)
    monkeypatch.setattr(panel_file, "home", lambda: tmp_path)
    return tmp_path / "panels"


def stored(folder):
    return {path: path.stat().st_ino for path in folder.iterdir() if path.name != "lock"}


def test_a_model_larger_than_memory_runs_from_its_cached_panels(small_model, tmp_path, request):
    model, ids = shutil.copy(small_model, tmp_path / "model.gguf"), random_ids(70)
    expected, folder = ferrule.LLM(model).logits(ids), request.getfixturevalue("short_of_memory")
    first = ferrule.LLM(model)
    written = stored(folder)
    np.testing.assert_array_equal(first.logits(ids), expected)
    np.testing.assert_array_equal(ferrule.LLM(model, threads=3).logits(ids), expected)
    assert len(written) == 1 and stored(folder) == written

    with ferrule.gguf.open(model) as file:
        place = file.tensors["blk.0.ffn_up.weight"].offset + 40
    with model.open("r+b") as file:
        file.seek(place), file.write(bytes(64))
    changed = ferrule.LLM(model).logits(ids)
    assert not np.array_equal(changed, expected)
    assert stored(folder).keys() == written.keys()
    np.testing.assert_array_equal(first.logits(ids), expected)

    del first
    os.truncate(*written, 1000)
    np.testing.assert_array_equal(ferrule.LLM(model).logits(ids), changed)


def test_other_panels_go_only_if_that_makes_room(small_model, short_of_memory, monkeypatch):
    short_of_memory.mkdir()
    (other := short_of_memory / ("0" * 32)).write_bytes(bytes(4 << 20))
    usage = shutil.disk_usage(home().anchor)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    with pytest.raises(ferrule.Error, match=r"more than the free memory, and the disk .* lacks 1\.1 GB"):
        ferrule.LLM(small_model)
    assert other.exists()
    with monkeypatch.context() as patch:  # a model that only just fits needs no disk
        patch.setattr(panels, "free_memory", lambda: 100 << 20)
        assert np.isfinite(ferrule.LLM(small_model).logits([1])).all() and other.exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1 << 30))
    ferrule.LLM(small_model)
    assert not other.exists()


def test_a_cache_of_bytes_is_close_and_keeps_the_same_bits():
    exact, rounded = ferrule.LLM(f"{SMOL}:F16"), ferrule.LLM(f"{SMOL}:F16", cache_type="q8_0")
    ids = exact.tokenize(PROSE)
    logits = [each.logits(ids).astype(np.float64) for each in (exact, rounded)]
    p, q = (each - np.logaddexp.reduce(each, axis=1, keepdims=True) for each in logits)
    assert 1e-6 < (np.exp(p) * (p - q)).sum(axis=1).mean() < 1e-3
    np.testing.assert_array_equal(rounded.logits(ids, first=len(ids) - 1), logits[1][-1:])
    with pytest.raises(ferrule.Error, match="cache type"):
        ferrule.LLM(SMOL, cache_type="q4_0")
