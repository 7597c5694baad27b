import json
import subprocess
import sys
import threading

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.models import PROSE, mean_kl
from support.peer import llama_cpp_predictions
from support.samples import checkpoint_folder, contents, importance_file, importance_for, llama_shapes, noise

import ferrule.gguf
from ferrule import Error
from ferrule.convert import conversion
from ferrule.convert.importance import read_importance
from ferrule.convert.plan import Request, make_plan
from ferrule.convert.source import open_source
from ferrule.formats.encode import quantize
from ferrule.formats.file_types import file_type
from ferrule.formats.tensor_types import tensor_type


def convert(path, output, kind, **options):
    with open_source(path) as source:
        plan = make_plan(source, Request(file_type(kind), **options))
        conversion.write_converted(source, plan, output)
    return plan


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(conversion, "_WEIGHTS_A_SLICE", 300)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_checkpoint_keeps_its_weights(tmp_path, out, dtype, small_slices):
    tensors = checkpoint_folder(tmp_path / "tiny", dtype=dtype)
    convert(tmp_path / "tiny", out, "F32")
    keys, written = contents(out)
    assert [keys[f"general.{key}"][1] for key in ("architecture", "name", "file_type")] == ["llama", "tiny", 0]
    assert len(written) == len(tensors)
    for ours, theirs in {
        "token_embd": "embed_tokens",
        "blk.1.ffn_up": "layers.1.mlp.up_proj",
        "output_norm": "norm",
    }.items():
        assert written[f"{ours}.weight"][2] == tensors[f"model.{theirs}.weight"].astype(np.float32).tobytes()


def test_shards_slices_and_a_detour_through_gguf_change_nothing(tmp_path, out, request):
    checkpoint_folder(tmp_path / "one" / "tiny")
    checkpoint_folder(tmp_path / "three" / "tiny", shards=3)
    convert(tmp_path / "one" / "tiny", out, "Q4_0")
    request.getfixturevalue("small_slices")
    convert(tmp_path / "three" / "tiny", tmp_path / "bf16.gguf", "BF16")
    with ferrule.gguf.open(tmp_path / "bf16.gguf") as file:
        shards = ferrule.gguf.write_shards(tmp_path / "part", file.typed_metadata, file.tensors, max_tensors=12)
    convert(shards[0], tmp_path / "again.gguf", "Q4_0")
    assert (tmp_path / "again.gguf").read_bytes() == out.read_bytes()


@pytest.mark.parametrize("kind", ["F16", "Q4_K_M"])
def test_llama_cpp_runs_a_converted_checkpoint(tmp_path, out, kind):
    checkpoint_folder(tmp_path / "tiny", width=256)
    convert(tmp_path / "tiny", out, kind)
    ids, theirs = llama_cpp_predictions(out, PROSE, tmp_path, "-t", 1, "--check-tensors", "--no-repack", length=64)
    assert mean_kl(theirs, ferrule.LLM(out).logits(ids)[32:-1]) < 1e-3


def test_each_expert_gets_its_own_importance(tmp_path, out, small_slices):
    model = llama_shapes(tmp_path / "model.gguf", experts=4)
    importance = read_importance(importance_for(model, tmp_path / "imatrix.gguf"))
    convert(model, out, "Q4_0", importance=importance)
    with ferrule.gguf.open(model) as before, ferrule.gguf.open(out) as after:
        assert after.metadata["quantize.imatrix.file"] == "imatrix.gguf"
        assert after.tensors["blk.0.ffn_gate_inp.weight"].type.name == "F32"
        for name in ("blk.1.ffn_up_exps.weight", "blk.1.attn_q.weight"):
            matrices, columns = (
                before.tensors[name].numpy().reshape(-1, 2, 256),
                importance.columns[name].reshape(-1, 256),
            )
            expected = b"".join(quantize(matrix, "Q4_0", each) for matrix, each in zip(matrices, columns, strict=True))
            assert after.tensors[name].raw().tobytes() == expected != quantize(matrices, "Q4_0").tobytes()


def test_importance_must_be_there_and_fit(tmp_path, out):
    model = llama_shapes(tmp_path / "model.gguf")

    def covering(name, size):
        return read_importance(importance_file(tmp_path / "imatrix.gguf", {name: np.ones((1, size))}))

    for kind, importance, message in [
        ("IQ2_XXS", None, "useless without importance data.*--imatrix"),
        ("IQ2_XXS", covering("blk.0.attn_q.weight", 256), "has none for it"),
        ("Q4_0", covering("blk.0.attn_q.weight", 128), "128 values.*needs 256"),
        ("Q4_0", covering("other.weight", 256), "another model"),
    ]:
        with pytest.raises(Error, match=message):
            convert(model, out, kind, importance=importance)
    assert not out.exists()
    [remark] = convert(model, out, "Q8_0", importance=covering("blk.0.attn_q.weight", 256)).remarks
    assert "no data for 13 tensors" in remark


@pytest.mark.parametrize(("row", "expected", "bits"), [(576, "Q5_0", 5.5), (288, "Q5_0", 5.5), (14, "F16", 16)])
def test_fall_backs_are_reported_with_the_true_bits(tmp_path, out, row, expected, bits):
    plan = convert(llama_shapes(tmp_path / "a.gguf", row=row), out, "F16", overrides=[("*", tensor_type("Q4_K"))])
    assert plan.remarks == [f"15 tensors fell back from Q4_K to {expected}: rows of {row} do not divide by 256."]
    assert plan.bits_per_weight == pytest.approx((15 * 2 * bits + 3 * 32) / (15 * 2 + 3))
    assert {kind for kind, _, _ in contents(out)[1].values()} == {expected, "F32"}


@pytest.mark.parametrize(("row", "expected", "bits"), [(576, "Q5_0", 5.5), (288, "Q5_0", 5.5), (14, "F16", 16)])
def test_a_recipe_falls_back_as_an_override_does(tmp_path, out, row, expected, bits):
    plan = convert(llama_shapes(tmp_path / "a.gguf", row=row), out, "Q4_K_M")
    assert any(f"fell back from Q4_K to {expected}: rows of {row}" in remark for remark in plan.remarks)
    with ferrule.gguf.open(out) as file:
        query, tensors = file.tensors["blk.0.attn_q.weight"], file.tensors.values()
        assert (query.type.name, 8 * query.nbytes / query.size) == (expected, bits)
        assert plan.bits_per_weight == pytest.approx(8 * sum(t.nbytes for t in tensors) / sum(t.size for t in tensors))


def test_quantizing_twice_needs_the_flag_but_decoding_does_not(tmp_path, out):
    convert(llama_shapes(tmp_path / "a.gguf"), eight := tmp_path / "eight.gguf", "Q8_0")
    with pytest.raises(Error, match=r"already quantized.*--requantize"):
        convert(eight, out, "Q4_0")
    convert(eight, out, "Q4_0", requantize=True)
    assert contents(out)[1]["blk.0.ffn_up.weight"][0] == "Q4_0"
    convert(eight, out, "F32")
    raw = np.frombuffer(contents(eight)[1]["token_embd.weight"][2], np.uint8)
    assert contents(out)[1]["token_embd.weight"][2] == gguf.dequantize(raw, gguf.GGMLQuantizationType.Q8_0).tobytes()


def test_tensors_that_are_not_weight_matrices_stay_as_they_are(tmp_path, out):
    extra = {
        "blk.0.ffn_up.scale": noise(1),
        "blk.0.ssm_conv1d.weight": noise(8, 32),
        "blk.0.attn_q.bias": noise(256, dtype=np.float16),
        "table.weight": np.arange(64, dtype=np.int32).reshape(2, 32),
    }
    convert(model := llama_shapes(tmp_path / "a.gguf", extra=extra), out, "Q8_0")
    assert [contents(out)[1][name] for name in extra] == [contents(model)[1][name] for name in extra]


@pytest.mark.parametrize(("value", "kind"), [(np.nan, "Q8_0"), (np.inf, "F32"), (1e9, "Q8_0"), (1e5, "F16")])
def test_weights_that_cannot_be_stored_name_their_tensor(tmp_path, out, value, kind):
    model = llama_shapes(tmp_path / "a.gguf", extra={"odd.weight": np.full((2, 32), value, np.float32)})
    with pytest.raises(Error, match=r"'odd\.weight'"):
        convert(model, out, kind)
    assert list(tmp_path.iterdir()) == [model]
    assert not any(thread.name.startswith("convert") for thread in threading.enumerate())


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


SECOND, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda path: path.unlink(), "no config.json"),
        ("config.json", lambda path: path.write_text("{,}"), "not valid JSON.*line 1"),
        ("config.json", lambda path: path.write_text("[]"), "JSON object"),
        ("config.json", lambda path: change_json(path, model_type="novel"), "'novel'"),
        ("config.json", lambda path: change_json(path, quantization_config={"bits": 4}), "already quantized"),
        (SECOND, lambda path: path.unlink(), f"lacks {SECOND}"),
        (SECOND, lambda path: path.write_bytes(path.read_bytes()[:-1]), f"{SECOND} is cut short"),
        (SECOND, lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (SECOND, lambda path: save_file({n: t.astype(np.int8) for n, t in load_file(path).items()}, path), "as I8"),
        (INDEX, lambda path: path.unlink(), "neither model.safetensors"),
        (INDEX, lambda path: change_json(path, weight_map={"a": "../b"}), "not the name of a file"),
    ],
)
def test_damaged_checkpoints_are_refused(tmp_path, out, name, damage, message):
    checkpoint_folder(tmp_path / "tiny", shards=2)
    damage(tmp_path / "tiny" / name)
    with pytest.raises(Error, match=message):
        convert(tmp_path / "tiny", out, "F16")
    assert not out.exists()


def test_no_file_of_the_checkpoint_can_be_the_output(tmp_path):
    checkpoint_folder(tmp_path / "tiny")
    with pytest.raises(Error, match="also an input"):
        convert(tmp_path / "tiny", tmp_path / "tiny" / "model.safetensors", "F16")


PEAK = """
import re, sys
from pathlib import Path
from ferrule.cli.main import app
app(sys.argv[1:], standalone_mode=False)
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of resident memory from /proc")
def test_memory_does_not_grow_with_the_model(tmp_path, out):
    def peak_megabytes(rows):
        llama_shapes(model := tmp_path / "a.gguf", extra={"large.weight": np.ones((rows, 4096), np.float16)})
        command = [sys.executable, "-c", PEAK, "convert", model, out, "--type", "BF16"]
        return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1]) / 1000

    smaller = peak_megabytes(8_000)
    assert peak_megabytes(32_000) - smaller < 50  # the model grows by 200
