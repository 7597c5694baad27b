import json
from pathlib import Path

import numpy as np
import pytest
from support.command_line import invoke
from support.models import (
    PROSE,
    SMOL,
    decibels,
    expected_logits,
    mean_kl,
    random_ids,
    seeded_llama,
    smol_in_transformers,
)
from support.peer import run_llama_cpp
from support.samples import checkpoint_folder

import ferrule
from ferrule.gguf import TensorData
from ferrule.jit.targets import available_targets
from ferrule.store.resolve import resolve

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "tied": {},
    "odd sizes": {"hidden_size": 54, "intermediate_size": 37, "num_attention_heads": 3, "num_key_value_heads": 3},
    "own head width and biases": {
        "head_dim": 20,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": False,
    },
    "linear positions": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "llama 3 positions": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5000.0, **LLAMA3}},
}


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_logits_match_transformers(tmp_path, settings, device):
    model, ids = seeded_llama(tmp_path, **settings), random_ids(300)
    with ferrule.LLM(f"{tmp_path}:F32", device=device, chunk=128) as llm:
        assert decibels(expected_logits(model, ids), llm.logits(ids)) > 90


@pytest.mark.parametrize("target", available_targets(), ids=str)
def test_real_weights_match_transformers(target, monkeypatch):
    monkeypatch.setenv("FERRULE_CPU_TARGET", target.name)
    with ferrule.LLM(f"{SMOL}:F16") as llm:
        ids = llm.tokenize(PROSE)
        assert mean_kl(expected_logits(smol_in_transformers(), ids), llm.logits(ids)) < 1e-4


def test_real_weights_in_the_default_type_stay_close():
    with ferrule.LLM(SMOL) as llm:
        ids = llm.tokenize(PROSE + (Path(__file__).parents[2] / "LICENSE").read_text())
        assert mean_kl(expected_logits(smol_in_transformers(), ids), llm.logits(ids)) < 5e-3


def test_llama_cpp_runs_our_file_and_we_run_its(tmp_path):
    with ferrule.LLM(f"{SMOL}:F16") as llm:
        ours, reply = llm.path, llm.generate("The capital of France is", max_tokens=8)
    options = "-p", "The capital of France is", "-n", 8, "--temp", 0, "-no-cnv", "--no-display-prompt"
    assert run_llama_cpp("llama-completion", "-m", ours, *options).stdout.strip() == reply.text.strip()
    run_llama_cpp("llama-quantize", ours, tmp_path / "theirs.gguf", "Q4_K_M")
    with ferrule.LLM(tmp_path / "theirs.gguf") as llm:
        assert "Paris" in llm.chat([{"role": "user", "content": "What is the capital of France?"}]).text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks the tensor blk.2"),
        ({"num_key_value_heads": 1}, "attn_k.weight has shape"),
        ({"partial_rotary_factor": 0.5}, "rope.dimension_count"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_a_checkpoint_that_could_not_run_is_not_converted(tmp_path, change, message):
    checkpoint_folder(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ferrule.Error, match=message):
        invoke("convert", tmp_path, tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


def rewritten(source, path, metadata=(), tensors=()):
    """A copy with some keys and tensors changed, or left out where they are None."""
    with ferrule.gguf.open(source) as file:
        changed = (file.metadata | dict(metadata), file.tensors | dict(tensors))
        ferrule.gguf.write(
            path, *({key: value for key, value in each.items() if value is not None} for each in changed)
        )
    return path


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba'. Supported: .*llama"),
        ({"llama.embedding_length": 512}, {}, r"token_embd.weight has shape \(258, 256\)"),
        ({"llama.attention.head_count_kv": 4}, {}, "attn_k.weight has shape"),
        ({"llama.attention.head_count_kv": 3}, {}, "cannot share"),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ({"llama.block_count": 3}, {}, "lacks the tensor blk.2"),
        ({"llama.block_count": 1}, {}, "no layer uses blk.1"),
        ({"llama.block_count": 2**31}, {}, "at most 1,024"),
        ({"llama.rope.dimension_count": 34}, {}, "at most 32"),
        ({"llama.rope.freq_base": float("nan")}, {}, "freq_base is nan"),
        ({"llama.rope.scaling.type": "spiral"}, {}, "'spiral'"),
        ({"llama.rope.scaling.alpha": 1.2}, {}, "alpha"),
        ({"llama.attention.causal": False}, {}, "causal to False"),
        ({"prism.hadamard.version": 1}, {}, "rotated activations"),
        ({"llama.feed_forward_length": None}, {}, "lacks the key llama.feed_forward_length"),
        ({}, {"output.weight": np.zeros((257, 256), np.float32)}, "output.weight has shape"),
        ({}, {"output.weight": np.zeros((258, 256), np.int32)}, "stored as I32"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(32, np.float32)}, "no layer uses blk.0.attn_q_norm"),
    ],
)
def test_a_file_that_disagrees_with_itself_is_refused(small_model, tmp_path, metadata, tensors, message):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.LLM(rewritten(small_model, tmp_path / "m.gguf", metadata, tensors))


@pytest.mark.parametrize(("name", "largest", "file_type"), [("NVFP4", 2000, 39), ("F8_E4M3", 400, 42)])
def test_companion_scales_are_applied(tmp_path, name, largest, file_type):
    seeded_llama(tmp_path, hidden_size=128, intermediate_size=192, num_attention_heads=4, tie_word_embeddings=False)
    source, scaled, folded = resolve(f"{tmp_path}:F32"), {}, {}
    with ferrule.gguf.open(source) as file:
        for key, tensor in file.tensors.items():
            if len(tensor.shape) == 2 and "embd" not in key:
                scale = np.abs(tensor.numpy()).max().reshape(1) / largest
                raw, stem = ferrule.quantize(tensor.numpy() / scale, name), key.removesuffix("weight")
                scaled |= {key: TensorData.stored(raw, name), f"{stem}scale": scale, f"{stem}input_scale": scale * 7}
                folded[key] = ferrule.dequantize(raw, name) * scale
    path, ids = rewritten(source, tmp_path / "scaled.gguf", {"general.file_type": file_type}, scaled), random_ids(70)
    expected = ferrule.LLM(rewritten(source, tmp_path / "folded.gguf", {}, folded)).logits(ids)
    assert decibels(expected, ferrule.LLM(path, device="reference").logits(ids)) > 60
    assert decibels(expected, ferrule.LLM(path).logits(ids)) > 25  # NVFP4 rounds its activations
    assert name in invoke("inspect", path).stdout.split("Metadata")[0]


@pytest.mark.parametrize("file_type", [33, 500], ids=["withdrawn", "unknown"])
def test_an_unknown_file_type_over_valid_tensors_runs(small_model, tmp_path, file_type):
    ids, odd = random_ids(5), rewritten(small_model, tmp_path / "m.gguf", {"general.file_type": file_type})
    np.testing.assert_array_equal(ferrule.LLM(odd).logits(ids), ferrule.LLM(small_model).logits(ids))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(small_model, tmp_path, value, temperature):
    gain = np.ones(256, np.float32)
    gain[7] = value
    with ferrule.LLM(rewritten(small_model, tmp_path / "m.gguf", {}, {"blk.0.ffn_norm.weight": gain})) as llm:
        with pytest.raises(ferrule.Error, match="not finite"):
            llm.generate("abc", temperature=temperature)
        with pytest.raises(ferrule.Error, match="not finite"):
            llm.logits([1, 2])


def test_a_long_context_takes_memory_only_as_it_is_used(small_model, tmp_path):
    with ferrule.LLM(rewritten(small_model, tmp_path / "m.gguf", {"llama.context_length": 1 << 24})) as llm:
        assert llm.context == 1 << 24  # whose cache would take 8 GB
        llm.generate(random_ids(100), max_tokens=3, ignore_eos=True, speculate=False)
        assert llm._engine._scheduler._pages.pages.created == 2


def test_mutated_models_run_or_are_refused(small_model, tmp_path):
    original, rng, outcomes = small_model.read_bytes(), np.random.default_rng(0), set()
    with ferrule.gguf.open(small_model) as file:
        keys = [original.index(key.encode()) + len(key) + 4 for key in file.metadata if key.startswith("llama.")]
        shapes = [original.index(name.encode()) + len(name) + 4 for name in file.tensors]
    for trial in range(120):
        data = bytearray(original)
        data[rng.choice(keys) + rng.integers(4) if trial % 2 else rng.choice(shapes) + rng.integers(20)] = rng.choice(
            [0, 1, 2, 8, 255]
        )
        (path := tmp_path / f"{trial}.gguf").write_bytes(data)
        try:
            with ferrule.LLM(path) as llm:
                outcomes.add(llm.logits([1, 2]).shape)
        except ferrule.Error:
            outcomes.add("refused")
    assert outcomes == {(2, 258), "refused"}


def test_a_large_table_is_read_from_its_file(small_model, monkeypatch):
    ids = list(range(258))
    expected = ferrule.LLM(small_model).logits(ids)
    monkeypatch.setattr("ferrule.backends.cpu.lowering.products._LARGEST_COPIED_TABLE", 0)
    llm = ferrule.LLM(small_model)
    assert not all(array.flags.writeable for array in llm._engine._scheduler._program._arrays.values())
    np.testing.assert_array_equal(llm.logits(ids), expected)
