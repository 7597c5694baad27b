import json
import os
import subprocess

import gguf
import numpy as np
import pytest
from support.command_line import PROGRAM, invoke, spawn
from support.samples import foreign_file, llama_shapes, retyped, sample_file

from ferrule.base.version import __version__


def test_json_agrees_with_the_gguf_package(tmp_path):
    path = llama_shapes(tmp_path / "a.gguf", key_heads=2)
    facts, reader = json.loads(invoke("inspect", path, "--json").stdout), gguf.GGUFReader(path)
    assert facts["metadata"] == {key: field.contents() for key, field in reader.fields.items() if "GGUF." not in key}
    assert facts["tensors"] == [
        {"name": each.name, "shape": list(each.data.shape), "type": each.tensor_type.name, "bytes": each.n_bytes}
        for each in reader.tensors
    ]
    assert (facts["file_type"], facts["weights"]) == ("F16", 33 * 256)
    assert facts["bits_per_weight"] == pytest.approx((30 * 16 + 3 * 32) / 33)
    layers, key_heads, head_width = 2, 2, 32
    cache = layers * key_heads * head_width * 2 * 2
    assert facts["memory"] == {"weight_bytes": 72 * 256, "cache_bytes_per_token": cache, "context": 64}


def test_text_shows_type_keys_and_tensors(tmp_path):
    text = " ".join(invoke("inspect", sample_file(tmp_path / "a.gguf")).stdout.split())
    for part in ("F16 (guessed)", "small int8 -3", 'x 4 ["a", "", "语言", "b c"]', "second.weight [2, 3, 32] Q8_0 204"):
        assert part in text


@pytest.mark.parametrize(("type_id", "shown"), [(31, "Q4_0_4_4 (withdrawn)"), (200, "unknown (200)")])
def test_unreadable_types_are_shown(tmp_path, type_id, shown):
    path = retyped(
        foreign_file(tmp_path / "a.gguf", {"general.file_type": 77}, {"a": np.zeros(32, np.int8)}), "a", type_id
    )
    text = invoke("inspect", path).stdout
    assert shown in text and "unknown (77)" in text


def test_a_files_strings_cannot_steer_the_terminal(tmp_path):
    hostile = "\x1b[2J\x9b1m\u202e\r\n[bold]"
    path = foreign_file(tmp_path / "a.gguf", {hostile: hostile, "list": [hostile]}, {hostile: np.zeros(1, np.int8)})
    text = invoke("inspect", path).stdout
    assert text.replace("\n", "").isprintable() and text.count("[bold]") == 4


def test_json_stays_valid_for_odd_values(tmp_path):
    path = foreign_file(tmp_path / "a.gguf", {"a": float("nan"), "b": [float("-inf"), 1.0], "c": "@@"})
    path.write_bytes(path.read_bytes().replace(b"@@", b"\xff@"))
    metadata = json.loads(invoke("inspect", path, "--json").stdout)["metadata"]
    assert [metadata[key] for key in "abc"] == ["nan", ["-inf", 1.0], "\udcff@"]


def test_a_terminal_without_unicode(tmp_path):
    result = spawn("inspect", sample_file(tmp_path / "a.gguf"), env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (0, "") and r"\u8bed" in result.stdout


def test_a_mistake_gets_one_message_and_no_traceback(tmp_path):
    result = spawn("inspect", tmp_path / "absent\x1b.gguf")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ") and r"absent\x1b.gguf does not exist" in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_ends_quietly(tmp_path, unbuffered):
    read, write = os.pipe()
    os.close(read)
    command, env = (
        [*PROGRAM, "inspect", sample_file(tmp_path / "a.gguf")],
        os.environ | {"PYTHONUNBUFFERED": unbuffered},
    )
    result = subprocess.run(command, stdout=write, stderr=subprocess.PIPE, env=env)
    os.close(write)
    assert (result.returncode, result.stderr) == (1, b"")


def test_version():
    assert invoke("--version").stdout == f"ferrule {__version__}\n"
