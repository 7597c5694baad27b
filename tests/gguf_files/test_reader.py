import struct
import sys

import gguf
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.samples import foreign_file, noise, retyped, sample_file

import ferrule.gguf
from ferrule import Error
from ferrule.formats.tensor_types import tensor_type


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "模型 и файлы").mkdir()
    return sample_file(folder / "a model.gguf")


def patch(path, after, replacement, skip=0):
    """Overwrite the bytes that come `skip` bytes after the first `after`."""
    data = path.read_bytes()
    at = data.index(after) + len(after) + skip
    path.write_bytes(data[:at] + replacement + data[at + len(replacement) :])


def u64(number):
    return struct.pack("<Q", number)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [None, 64])
@pytest.mark.parametrize("padded", [True, False])
def test_reads_what_the_gguf_package_wrote(tmp_path, version, alignment, padded):
    path = sample_file(tmp_path / "a.gguf", alignment=alignment)
    patch(path, b"GGUF", bytes([version]))
    if not padded:
        path.write_bytes(path.read_bytes()[: 20 - (alignment or 32)])
    with ferrule.gguf.open(path) as file:
        assert file.version == version
        assert file.metadata["tokenizer.ggml.tokens"] == ["a", "", "语言", "b c"]
        np.testing.assert_array_equal(file.metadata["tokenizer.ggml.scores"], np.float32([0.5, -1, 2, 0]), strict=True)
        assert repr([file.metadata[key] for key in ("small", "tokenizer.ggml.add_bos_token")]) == "[-3, True]"
        first, second, ids, last = (tensor.numpy() for tensor in file.tensors.values())
        raw = file.tensors["second.weight"].raw()
    assert raw.shape == (2, 3, 34) and not raw.flags.writeable
    np.testing.assert_array_equal(first, noise(3, 64, dtype=np.float16).astype(np.float32), strict=True)
    np.testing.assert_array_equal(second, gguf.dequantize(raw, gguf.GGMLQuantizationType.Q8_0), strict=True)
    np.testing.assert_array_equal(ids, np.arange(6, dtype=np.int32).reshape(2, 3), strict=True)
    np.testing.assert_array_equal(last, noise(5), strict=True)


AWKWARD = st.sampled_from([b"", b"\0", b"\0" * 9, u64(1), b"a" + u64(3) + b"b", b"\xe8\xaf", b"x" * 255, b"y" * 256])


@settings(deadline=None, max_examples=60, derandomize=True, database=None)
@given(st.lists(st.tuples(AWKWARD | st.binary(max_size=12), st.sampled_from([1, 2, 300, 9000])), max_size=6))
def test_string_arrays_keep_every_byte(tmp_path_factory, runs):
    strings = [string for string, count in runs for _ in range(count)]
    array = struct.pack("<IIQ", 9, 8, len(strings)) + b"".join(u64(len(string)) + string for string in strings)
    path = tmp_path_factory.getbasetemp() / "strings.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + u64(1) + b"a" + array + u64(1) + b"b" + array)
    with ferrule.gguf.open(path) as file:
        assert file.metadata["a"] == file.metadata["b"]
        assert [string.encode(errors="surrogateescape") for string in file.metadata["a"]] == strings


def test_value_checks_presence_and_kind(path):
    with ferrule.gguf.open(path) as file:
        assert file.value("llama.block_count", int) == 1
        assert repr(file.value("llama.block_count", float)) == "1.0"
        assert file.value("absent", str, default=None) is None
        with pytest.raises(Error, match=r"a model\.gguf lacks the key absent"):
            file.value("absent", int)
        for key in ("llama.rope.freq_base", "tokenizer.ggml.add_bos_token", "tokenizer.ggml.scores", "general.name"):
            with pytest.raises(Error, match=rf"a model\.gguf: {key} must be an integer"):
                file.value(key, int, default=0)


def test_a_missing_last_byte_is_named(path):
    path.write_bytes(path.read_bytes()[: -12 - 1])
    with pytest.raises(Error, match=r"a model\.gguf.*'last\.bias'.*1 byte is missing"):
        ferrule.gguf.open(path)


def test_every_shorter_file_is_refused(path):
    whole = path.read_bytes()[:-12]
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(Error):
            ferrule.gguf.open(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n<!doctype html><html>", "web page"),
        (b"tjgg\3\0\0\0", "old GGML format"),
        (b"lmgg\0\0\0\0", "old GGML format"),
        (u64(80) + b'{"a":{}}', "safetensors"),
        (b"Entry not found", "not a GGUF file"),
        (b"GGUF\1\0\0\0" + bytes(16), "version 1 is obsolete"),
        (b"GGUF\4\0\0\0" + bytes(16), "version 4 is unknown"),
    ],
)
def test_other_files_are_called_what_they_are(path, content, message):
    path.write_bytes(content)
    with pytest.raises(Error, match=message):
        ferrule.gguf.open(path)


def test_absent_files_and_folders_are_refused(tmp_path):
    with pytest.raises(Error, match="does not exist"):
        ferrule.gguf.open(tmp_path / "absent.gguf")
    with pytest.raises(Error, match="not a regular file"):
        ferrule.gguf.open(tmp_path)


def test_the_other_byte_order_is_named(tmp_path):
    with pytest.raises(Error, match="byte order"):
        ferrule.gguf.open(foreign_file(tmp_path / "a.gguf", endianess=gguf.GGUFEndian.BIG))


@pytest.mark.parametrize(
    ("after", "skip", "replacement", "message"),
    [
        (b"GGUF", 4, u64(1 << 60), "tensors, more than the file can hold"),
        (b"GGUF", 12, u64(1 << 32), "keys, more than the file can hold"),
        (b"general.name", 4, u64(1 << 63), "'general.name' reaches .* past the end"),
        (b"general.name", 0, b"\x63", "unknown value type 99"),
        (b"ggml.tokens", 8, u64(1 << 40), "strings, more than the file can hold"),
        (b"ggml.tokens", 4, b"\x09", "nested arrays"),
        (b"ggml.scores", 8, u64((1 << 62) + 1), "numbers, more than the file can hold"),
        (b"ggml.scores", -6, b"tokens", "appears twice"),
        (b"first.weight", 0, b"\5", "5 dimensions"),
        (b"first.weight", 4, u64(1 << 62), "impossible shape"),
        (b"first.weight", 12, u64(4), "overlap"),
        (b"first.weight", 24, u64(3), "no multiple of 32"),
        (b"first.weight", 24, u64(1 << 63), "past the end"),
        (b"second.weight", 4, u64(31), "blocks of 32"),
    ],
)
def test_damage_is_refused(path, after, skip, replacement, message):
    patch(path, after, replacement, skip)
    with pytest.raises(Error, match=message):
        ferrule.gguf.open(path)


@pytest.mark.parametrize("alignment", [0, 48, 1 << 31, "32"])
def test_impossible_alignments_are_refused(tmp_path, alignment):
    with pytest.raises(Error, match="power of two"):
        ferrule.gguf.open(foreign_file(tmp_path / "a.gguf", {"general.alignment": alignment}))


@pytest.mark.parametrize(
    ("type_id", "message"),
    [
        (4, "Q4_2"),
        (5, "Q4_3"),
        (31, "Q4_0_4_4"),
        (32, "Q4_0_4_8"),
        (33, "Q4_0_8_8"),
        (36, "IQ4_NL_4_4"),
        (37, "IQ4_NL_4_8"),
        (38, "IQ4_NL_8_8"),
        (200, "unknown type 200"),
    ],
)
def test_unreadable_types_fail_only_when_used(path, type_id, message):
    with ferrule.gguf.open(retyped(path, "first.weight", type_id)) as file:
        assert file.tensors["first.weight"].nbytes == 3 * 64 * 2
        assert file.tensors["ids"].numpy().sum() == 15
        with pytest.raises(Error, match=f"'first.weight'.*{message}.*convert the original"):
            file.tensors["first.weight"].numpy()


def test_a_closed_file_says_so(path):
    with ferrule.gguf.open(path) as file:
        tensor = file.tensors["ids"]
    with pytest.raises(Error, match="is closed"):
        tensor.raw()


@pytest.mark.skipif(sys.platform == "win32", reason="files are not sparse by default")
def test_a_tensor_over_four_gibibytes(tmp_path):
    path = tmp_path / "huge.gguf"
    entries = u64(1) + b"a" + struct.pack("<IQQIQ", 2, 1 << 15, 40_000, 0, 0)
    entries += u64(1) + b"b" + struct.pack("<IQIQ", 1, 1, 0, 40_000 << 17)
    with path.open("wb") as out:
        out.write(b"GGUF" + struct.pack("<IQQ", 3, 2, 0) + entries)
        out.seek(128 + (40_000 << 17) - 4)
        out.write(np.float32([7, 8]).tobytes())
    with ferrule.gguf.open(path) as file:
        assert file.tensors["a"].type is tensor_type("F32")
        assert file.tensors["a"].raw()[-1].view(np.float32)[-1] == 7
        assert file.tensors["b"].numpy() == [8]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take the advice when they please")
def test_release_gives_memory_back(tmp_path):
    with ferrule.gguf.open(foreign_file(tmp_path / "a.gguf", {}, {"a": np.ones(32 << 20, np.int8)})) as file:
        tensor = file.tensors["a"]
        assert tensor.raw().all()
        before = psutil.Process().memory_info().rss
        tensor.release()
        assert before - psutil.Process().memory_info().rss > 28 << 20
        assert tensor.raw().all()
