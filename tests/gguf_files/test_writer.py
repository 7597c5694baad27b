import errno
import os
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGUFValueType as Type
from support.samples import contents, noise, sample_file

import ferrule.gguf
from ferrule import Error
from ferrule.formats.tensor_types import tensor_type
from ferrule.gguf import TensorData, write, write_shards


@pytest.mark.parametrize("alignment", [None, 64])
def test_a_rewrite_is_the_same_file(tmp_path, alignment):
    original = sample_file(tmp_path / "a.gguf", alignment=alignment)
    with ferrule.gguf.open(original) as file:
        write(tmp_path / "b.gguf", file.typed_metadata, file.tensors)
    assert (tmp_path / "b.gguf").read_bytes() == original.read_bytes()


def test_python_values_get_the_types_that_llama_cpp_expects(tmp_path):
    expected = {
        "a": ([Type.UINT32], 7),
        "b": ([Type.INT32], -7),
        "c": ([Type.INT64], 2**40),
        "d": ([Type.FLOAT32], 0.5),
        "e": ([Type.BOOL], True),
        "f": ([Type.ARRAY, Type.INT32], [1, -2]),
        "g": ([Type.ARRAY, Type.FLOAT32], [1.5, 2.0]),
        "h": ([Type.ARRAY, Type.STRING], ["é", ""]),
    }
    write(tmp_path / "a.gguf", {key: value for key, (_, value) in expected.items()}, {})
    assert contents(tmp_path / "a.gguf")[0] == expected


def test_arrays_and_stored_bytes_keep_type_and_shape(tmp_path):
    raw = gguf.quantize(noise(3, 64), gguf.GGMLQuantizationType.Q4_0)
    half = noise(4, 6, dtype=ml_dtypes.bfloat16).T
    write(tmp_path / "a.gguf", {}, {"a": half, "b": TensorData.stored(raw, "q4_0")})
    assert contents(tmp_path / "a.gguf")[1] == {
        "a": ("BF16", [4, 6], half.tobytes()),
        "b": ("Q4_0", [64, 3], raw.tobytes()),
    }


def test_empty_and_scalar_things_survive(tmp_path):
    write(tmp_path / "a.gguf", {"a": [], "b": np.int16([])}, {"none": noise(0, 4), "one": np.array(3, np.float32)})
    with ferrule.gguf.open(tmp_path / "a.gguf") as file:
        write(tmp_path / "b.gguf", file.typed_metadata, file.tensors)
        assert [tensor.numpy().shape for tensor in file.tensors.values()] == [(0, 4), ()]
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"a": [[1], [2]]}, {}, "'a' cannot be stored"),
        ({"a": [1, "b"]}, {}, "'a' cannot be stored"),
        ({"a": None}, {}, "'a' cannot be stored"),
        ({"a": 2**70}, {}, "'a' cannot be stored"),
        ({"a": 1e300}, {}, "'a' cannot be stored"),
        ({"a": "\ud800"}, {}, "'a' cannot be stored"),
        ({"": 1}, {}, "cannot be empty"),
        ({"general.alignment": 24}, {}, "power of two"),
        ({}, {"é" * 32: noise(1)}, "63 bytes"),
        ({}, {"a": noise(1, 1, 1, 1, 1)}, "5 dimensions"),
        ({}, {"a": np.zeros(2, np.uint8)}, "no tensor type for uint8"),
        ({}, {"a": TensorData((4,), tensor_type("F32"), lambda: [noise(3)])}, "came as 12 bytes"),
    ],
)
def test_what_other_readers_would_refuse_is_not_written(tmp_path, metadata, tensors, message):
    with pytest.raises(Error, match=message):
        write(tmp_path / "a.gguf", metadata, tensors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_input_is_never_the_output(tmp_path, link):
    output = original = sample_file(tmp_path / "a.gguf")
    before = original.read_bytes()
    if link:
        link(original, output := tmp_path / "link.gguf")
    with ferrule.gguf.open(original) as file, pytest.raises(Error, match="also an input"):
        write(output, {}, file.tensors)
    assert original.read_bytes() == before


def test_places_that_cannot_take_a_file_are_refused(tmp_path, monkeypatch):
    with pytest.raises(Error, match="absent does not exist"):
        write(tmp_path / "absent" / "a.gguf", {}, {})
    with pytest.raises(Error, match="not a regular file"):
        write(tmp_path, {}, {})
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=100))
    with pytest.raises(Error, match="100 free"):
        write(tmp_path / "a.gguf", {}, {"a": noise(100)})


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), Error)]
)
def test_a_failed_write_leaves_only_the_older_files(tmp_path, failure, raised):
    def pieces():
        yield noise(2)
        raise failure

    older = {tmp_path / name: b"older" for name in ("a.gguf", "a-00001-of-00002.gguf")}
    for path, content in older.items():
        path.write_bytes(content)
    tensors = {"whole": noise(4), "half": TensorData((4,), tensor_type("F32"), pieces)}
    with pytest.raises(raised):
        write(tmp_path / "a.gguf", {}, tensors)
    with pytest.raises(raised):
        write_shards(tmp_path / "a", {}, tensors, max_tensors=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == older
