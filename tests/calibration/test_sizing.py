import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.command_line import invoke
from support.models import mean_kl, seeded_llama

import ferrule
from ferrule.calibration import sizing
from ferrule.calibration.survey import Survey
from ferrule.calibration.workshop import open_workshop
from ferrule.convert.source import open_source
from ferrule.formats.tensor_types import tensor_type


@given(st.integers(0, 1000), st.floats(0, 1.2))
def test_the_choice_fits_and_no_single_step_more_would(seed, share):
    random = np.random.default_rng(seed)
    options = {
        name: [sizing.Option(None, size * bits, weight * 4.0**-bits * random.uniform(0.5, 2)) for bits in (2, 3, 4, 6)]
        for name, size, weight in zip("abcd", random.integers(1, 9, 4), random.lognormal(0, 2, 4), strict=True)
    }
    least = sum(own[0].nbytes for own in options.values())
    budget = least + int(2 * least * share)
    chosen = sizing.choose(options, budget)
    used, harm = (sum(each[field] for each in chosen.values()) for field in (1, 2))
    assert used <= budget
    for name, own in options.items():
        assert not any(
            o.divergence < chosen[name].divergence and o.nbytes - chosen[name].nbytes <= budget - used for o in own
        )
    # Nothing is better that is smaller by the largest step.
    for others in itertools.product(*options.values()):
        assert sum(o.nbytes for o in others) > budget - 32 or sum(o.divergence for o in others) >= harm * (1 - 1e-9)


@pytest.mark.parametrize("name", ["qwen3", "qwen35", "gpt-oss"])
def test_the_survey_foretells_the_divergence_that_noise_in_a_matrix_causes(family, name, text, tmp_path):
    base, random, spread = family(name), np.random.default_rng(0), 1e-3
    with open_source(base) as source, open_workshop(source, None, 1) as workshop:
        subject, folder = workshop.subject(text.read_text("utf-8"), 1024)
        workshop.run("Measuring", (survey := Survey(subject, folder)).steps())
        names = [name for name in subject.uses if name.startswith(("blk.3.ffn_up", "blk.3.ffn_down", "output."))]
        foretold = {name: spread**2 / 2 * survey.of(name).stakes.sum() / 1024 for name in names}
    assert len(foretold) == 3
    with ferrule.gguf.open(base) as file, ferrule.LLM(base, threads=1) as full:
        for name, expected in foretold.items():
            weights = file.tensors[name].numpy()
            noisy = {name: weights + spread * random.standard_normal(weights.shape, np.float32)}
            ferrule.gguf.write(tmp_path / "noisy.gguf", file.typed_metadata, file.tensors | noisy)
            with ferrule.LLM(tmp_path / "noisy.gguf", threads=1) as llm:
                found = np.mean([mean_kl(full.logits(ids), llm.logits(ids)) for ids in subject.windows.tolist()])
            assert found == pytest.approx(expected, rel=0.3), name


def test_a_size_is_kept_and_well_spent(family, text, divergence, tmp_path):
    base, options = tmp_path / "base.gguf", ("--text", text, "--tokens", 4096, "--threads", 1)
    with ferrule.gguf.open(family("qwen2")) as file:  # two blocks come to matter little
        faint = {name: file.tensors[name].numpy() / 10 for name in ("blk.1.ffn_down.weight", "blk.2.ffn_down.weight")}
        ferrule.gguf.write(base, file.typed_metadata, file.tensors | faint)
    invoke("convert", base, recipe := tmp_path / "recipe.gguf", "--type", "Q5_0", *options)
    size = recipe.stat().st_size
    listed = invoke("convert", base, sized := tmp_path / "sized.gguf", "--size", size, "--dry-run", *options).stdout
    assert not sized.exists()
    invoke("convert", base, sized, "--size", size, *options)
    assert 0.99 * size < sized.stat().st_size <= size
    assert divergence(base, sized) < divergence(base, recipe)
    with ferrule.gguf.open(sized) as file:
        assert file.tensors["blk.1.ffn_up.weight"].nbytes < file.tensors["blk.0.ffn_up.weight"].nbytes
        assert [line.split()[-2] for line in listed.splitlines()[:-1]] == [t.type.name for t in file.tensors.values()]


def test_chosen_types_stay_and_a_large_size_gives_floats(family, text, tmp_path):
    options = "--size", "1 gb", "--tensor-type", "blk.1.*=q4_0", "--text", text, "--tokens", 512
    invoke("convert", family("qwen2"), path := tmp_path / "out.gguf", *options)
    with ferrule.gguf.open(path) as file:
        assert [file.tensors[f"blk.{layer}.ffn_up.weight"].type.name for layer in (0, 1)] == ["F16", "Q4_0"]


def test_too_small_a_size_names_the_least(family, text, tmp_path):
    with pytest.raises(ferrule.Error, match=r"takes ([\d.]+MB) in its smallest") as refusal:
        invoke("convert", family("qwen2"), tmp_path / "out.gguf", "--size", "50kB")
    least = refusal.value.args[0].split()[3]
    invoke("convert", family("qwen2"), tmp_path / "out.gguf", "--size", least, "--text", text, "--tokens", 512)


def test_wide_rows_get_small_types_and_trained_experts_stay(family, text, tmp_path):
    seeded_llama(tmp_path / "wide", hidden_size=256, intermediate_size=256, num_attention_heads=8)
    options = "--text", text, "--tokens", 512, "--threads", 1, "--dry-run"
    listed = invoke("convert", tmp_path / "wide", tmp_path / "out.gguf", "--size", "330kB", *options).stdout
    assert "IQ2_" in listed and "Q4_0" not in listed
    invoke(
        "convert",
        family("gpt-oss"),
        source := tmp_path / "oss.gguf",
        "--type",
        "F16",
        "--tensor-type",
        "*_exps.weight=MXFP4",
    )
    assert invoke("convert", source, tmp_path / "out.gguf", "--size", "1GB", *options).stdout.count("MXFP4") == 12


def test_a_matrix_with_an_outlying_input_gets_short_blocks(text, tmp_path):
    seeded_llama(tmp_path / "wide", hidden_size=256, intermediate_size=256, num_attention_heads=8)
    invoke("convert", tmp_path / "wide", plain := tmp_path / "plain.gguf", "--type", "F32")
    with ferrule.gguf.open(plain) as file:  # the same model, with one channel a hundred times as large
        gains = np.float32([100, *[1] * 255])
        moved = {
            f"blk.0.ffn_{name}.weight": by for name, by in (("norm", gains), ("up", 1 / gains), ("gate", 1 / gains))
        }
        moved = {name: file.tensors[name].numpy() * by for name, by in moved.items()}
        ferrule.gguf.write(base := tmp_path / "base.gguf", file.typed_metadata, file.tensors | moved)
    options = "--size", plain.stat().st_size * 5 // 32, "--text", text, "--tokens", 512, "--threads", 1, "--dry-run"
    lines = invoke("convert", base, tmp_path / "out.gguf", *options).stdout.splitlines()[:-1]
    blocks = {line.split()[0]: tensor_type(line.split()[-2]).block_size for line in lines}
    assert [blocks[f"blk.{layer}.ffn_up.weight"] for layer in (0, 1)] == [32, 256]
