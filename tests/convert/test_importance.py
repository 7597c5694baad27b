import struct

import numpy as np
import pytest
from support.peer import run_llama_cpp
from support.samples import importance_file, noise, sample_file

from ferrule import Error
from ferrule.convert.importance import read_importance

LEGACY = struct.pack("<ii1sii2f", 1, 1, b"a", 4, 2, 8.0, 2.0)


def test_sums_become_means_and_unused_experts_count_alike(tmp_path):
    path = importance_file(tmp_path / "i.gguf", {"a": [[8, 2], [0, 0], [3, 6]]}, {"a": [4, 0, 3]})
    np.testing.assert_array_equal(read_importance(path).columns["a"], np.float32([2, 0.5, 1, 1, 1, 2]), strict=True)


@pytest.mark.parametrize("trailer", [b"", struct.pack("<ii4s", 9, 4, b"text")])
def test_the_older_format(tmp_path, trailer):
    (path := tmp_path / "i.dat").write_bytes(LEGACY + trailer)
    np.testing.assert_array_equal(read_importance(path).columns["a"], np.float32([2, 0.5]), strict=True)


def test_both_formats_agree_when_llama_imatrix_converts_between_them(tmp_path):
    path = importance_file(
        tmp_path / "i.gguf", {"blk.0.ffn_up.weight": noise(2, 64) ** 2}, {"blk.0.ffn_up.weight": [3, 5]}
    )
    run_llama_cpp(
        "llama-imatrix", "-m", "unused", "--in-file", path, "--output-format", "dat", "-o", tmp_path / "i.dat"
    )
    [new], [old] = (read_importance(each).columns.values() for each in (path, tmp_path / "i.dat"))
    np.testing.assert_allclose(old, new, rtol=1e-6)


@pytest.mark.parametrize("content", [b"", b"Some calibration text.", LEGACY[:-1], LEGACY[:13] + b"\xff\xff\xff\x7f"])
def test_other_files_are_refused(tmp_path, content):
    (path := tmp_path / "i.dat").write_bytes(content)
    with pytest.raises(Error, match="not an importance matrix"):
        read_importance(path)


def test_a_model_and_impossible_values_are_refused(tmp_path):
    with pytest.raises(Error, match="not an importance matrix"):
        read_importance(sample_file(tmp_path / "model.gguf"))
    for value in (np.nan, np.inf, -1):
        with pytest.raises(Error, match="NaN importance for 'a'"):
            read_importance(importance_file(tmp_path / "i.gguf", {"a": [[1, value]]}))
