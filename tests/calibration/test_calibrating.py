import numpy as np
import pytest
from support.command_line import invoke
from support.families import GENERATIVE, seeded
from support.models import PROSE, SMOL, mean_kl, seeded_llama
from support.peer import llama_cpp, llama_cpp_predictions, run_llama_cpp

import ferrule
from ferrule.calibration import texts
from ferrule.convert.importance import read_importance

ONE_THREAD = "--threads", 1
ALIKE = {"mistral", "qwen2 with windows", "phi3 with a window", "gpt-oss with exact YaRN", "qwen35", "qwen3"}


@pytest.mark.parametrize("name", [name for name in GENERATIVE if name not in ALIKE])
def test_every_family_beats_an_importance_matrix_at_the_same_types(family, name, text, divergence, tmp_path):
    base, given = family(name), ("--text", text, "--tokens", 4096, *ONE_THREAD)
    invoke("imatrix", base, imatrix := tmp_path / "imatrix.gguf", *given)
    invoke("convert", base, plain := tmp_path / "plain.gguf", "--type", "Q4_0", "--imatrix", imatrix)
    result = invoke(
        "convert", base, calibrated := tmp_path / "calibrated.gguf", "--type", "Q4_0", "--calibrate", *given
    )
    assert "no data" not in result.stderr
    with ferrule.gguf.open(plain) as a, ferrule.gguf.open(calibrated) as b:
        assert [(n, t.type) for n, t in a.tensors.items()] == [(n, t.type) for n, t in b.tensors.items()]
    assert divergence(base, calibrated) < 0.8 * divergence(base, plain)


def test_shared_caches_whose_values_are_as_wide_as_others(text, tmp_path):
    settings = GENERATIVE["gemma4 with shared caches"][1] | {"global_head_dim": 16, "num_kv_shared_layers": 4}
    settings |= {"num_hidden_layers": 8, "layer_types": ["sliding_attention", "full_attention"] * 4}
    seeded(tmp_path / "gemma", "gemma4_text", settings)
    invoke("convert", tmp_path / "gemma", out := tmp_path / "out.gguf", "--text", text, "--tokens", 512, *ONE_THREAD)
    assert out.exists()


def test_a_checkpoint_writes_its_own_text_and_needs_no_importance_matrix(text, divergence, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "max_position_embeddings": 512}
    seeded_llama(folder := tmp_path / "llama", **sizes)
    invoke("convert", folder, base := tmp_path / "base.gguf", "--type", "F32")
    invoke("imatrix", folder, imatrix := tmp_path / "imatrix.gguf", "--tokens", 4096, *ONE_THREAD)
    invoke("convert", folder, plain := tmp_path / "plain.gguf", "--type", "IQ3_XXS", "--imatrix", imatrix)
    invoke(
        "convert",
        folder,
        own := tmp_path / "own.gguf",
        "--type",
        "IQ3_XXS",
        "--calibrate",
        "--tokens",
        4096,
        *ONE_THREAD,
    )
    assert divergence(base, own) < divergence(base, plain)


def test_what_a_real_model_writes_is_varied_and_repeatable():
    with ferrule.LLM(SMOL) as llm:
        first, again, later = (texts.written_windows(llm, 96, done) for done in (0, 0, texts.TOGETHER))
    assert first == again and np.shape(first) == (texts.TOGETHER, 96)
    assert len({tuple(window[-24:]) for window in first + later}) == 2 * texts.TOGETHER
    assert len(np.unique(first + later)) > 700


def test_a_long_text_is_sampled_from_end_to_end():
    assert texts.spread_over([[n] for n in range(100)], 4) == [[0], [25], [50], [75]]


def test_an_expert_that_saw_no_token_is_no_worse_than_a_plain_one(family, text, divergence, tmp_path):
    def routed(path, name, bias):
        """With the first expert of each layer always chosen, or never."""
        with ferrule.gguf.open(path) as file:
            biases = {n: np.float32([bias, 0, 0, 0, 0]) for n in file.tensors if n.endswith("gate_inp.bias")}
            ferrule.gguf.write(tmp_path / name, file.typed_metadata, file.tensors | biases)
        return tmp_path / name

    never, options = routed(family("gpt-oss"), "never.gguf", -100), ("--type", "F32", "--tensor-type", "*_exps*t=Q4_0")
    invoke("imatrix", never, imatrix := tmp_path / "imatrix.gguf", "--text", text, "--tokens", 2048, *ONE_THREAD)
    with ferrule.gguf.open(imatrix) as file:
        assert file.tensors["blk.1.ffn_up_exps.weight.counts"].numpy()[0] == 0
    invoke("convert", never, own := tmp_path / "own.gguf", *options, "--text", text, "--tokens", 2048, *ONE_THREAD)
    invoke("convert", never, plain := tmp_path / "plain.gguf", *options)
    base, own, plain = (routed(each, f"always-{each.name}", 100) for each in (never, own, plain))
    assert divergence(base, own) < divergence(base, plain)


def test_a_text_gives_the_same_file_however_it_was_saved(family, text, tmp_path):
    (other := tmp_path / "Другой.TXT").write_text(text.read_text("utf-8") + "\n", "utf-8-sig", newline="\r\n")
    for index, each in enumerate((text, other)):
        invoke(
            "convert", family("qwen2"), tmp_path / f"{index}.gguf", "--type", "q4_0", "--text", each, "--tokens", 1024
        )
    assert (tmp_path / "0.gguf").read_bytes() == (tmp_path / "1.gguf").read_bytes()


def test_an_embedding_model(text, tmp_path):
    name, sentences = "sentence-transformers/all-MiniLM-L6-v2", PROSE.split(". ")
    with pytest.raises(ferrule.Error, match="--text"):
        invoke("convert", name, tmp_path / "out.gguf", "--type", "Q4_0", "--calibrate")
    vectors = []
    for options in (["F16"], ["Q4_0"], ["Q4_0", "--text", text, "--tokens", 4096]):
        invoke("convert", name, path := tmp_path / f"{len(vectors)}.gguf", *ONE_THREAD, "--type", *options)
        with ferrule.LLM(path) as llm:
            vectors.append(llm.embed(sentences))
    plain, calibrated = (np.square(each - vectors[0]).sum() for each in vectors[1:])
    assert calibrated < 0.7 * plain


def test_mistakes_are_named_and_nothing_is_written(family, text, tmp_path):
    base, out = family("qwen2"), tmp_path / "out.gguf"
    (short := tmp_path / "short.txt").write_text("Too short.")
    invoke("convert", base, quantized := tmp_path / "quantized.gguf")
    with ferrule.gguf.open(base) as file:
        spoiled = {"blk.1.ffn_up.weight": file.tensors["blk.1.ffn_up.weight"].numpy() * np.nan}
        ferrule.gguf.write(damaged := tmp_path / "damaged.gguf", file.typed_metadata, file.tensors | spoiled)
    for arguments, message in [
        (("convert", base, out, "--size", "1GB", "--type", "Q4_0"), "either --size or --type"),
        (("convert", base, out, "--size", "large"), "not a size"),
        (("convert", base, out, "--type", "F16", "--calibrate"), "no matrix"),
        (("convert", base, out, "--text", short), "has 10 tokens"),
        (("convert", base, short, "--text", short), "also an input"),
        (("convert", base, base, "--calibrate"), "also an input"),
        (("imatrix", base, base), "also an input"),
        (("convert", quantized, out, "--size", "1GB"), "already quantized"),
        (("convert", damaged, out, "--text", text, "--tokens", 512), "NaN"),
        (("imatrix", damaged, out, "--text", text, "--tokens", 512), "NaN"),
        (("convert", "kyutai/mimi", out, "--type", "Q8_0", "--calibrate"), "audio codec"),
    ]:
        with pytest.raises(ferrule.Error, match=message):
            invoke(*arguments)
    assert not out.exists() and short.read_text() == "Too short."


@pytest.mark.parametrize("name", ["qwen2", "qwen3moe"])
def test_llama_cpp_measures_the_same_importance_and_reads_ours(family, name, text, tmp_path):
    llama_cpp()
    base, ours, theirs = family(name), tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    (part := tmp_path / "part.txt").write_text(text.read_text("utf-8")[:2100], "utf-8")
    invoke("imatrix", base, ours, "--text", part)
    run_llama_cpp("llama-imatrix", "-m", base, "-f", part, "-o", theirs, "--no-ppl", "--no-escape", "-t", 1)
    found, expected = (read_importance(path).columns for path in (ours, theirs))
    assert len(expected) >= 28
    for matrix, columns in expected.items():
        np.testing.assert_allclose(found[matrix], columns, rtol=0.05, err_msg=matrix)
    printed = run_llama_cpp("llama-quantize", "--imatrix", ours, base, tmp_path / "out.gguf", "Q4_0")
    assert f"{len(found)} importance matrix entries" in printed.stdout + printed.stderr


def test_llama_cpp_runs_a_file_of_mixed_types(family, text, tmp_path):
    llama_cpp()
    invoke(
        "convert", family("qwen2"), path := tmp_path / "out.gguf", "--size", "230kB", "--text", text, "--tokens", 1024
    )
    tokens, theirs = llama_cpp_predictions(path, text.read_text("utf-8"), tmp_path)
    with ferrule.LLM(path) as llm:
        assert mean_kl(theirs, llm.logits(tokens[:-1], 128)) < 2e-3
