"""Whole models on the HTP emulator, alone and split with the CPU."""

import json

import numpy as np
import pytest
from support.codecs import BUILDERS, voice
from support.command_line import invoke
from support.families import generative
from support.models import decibels, mean_kl, random_ids, watch_steps
from support.qnn import needs_emulator

import ferrule

pytestmark = needs_emulator


def test_batched_speculated_and_reused_requests_follow_the_reference(tiny, monkeypatch):
    llm, reference = ferrule.LLM(tiny, "qnn"), ferrule.LLM(tiny, "reference")
    assert llm.device == "qnn:htp"
    steps, opening = watch_steps(llm, monkeypatch), random_ids(110)
    prompts = [opening, [*opening[:100], 1, 2], [5, 6, 7] * 4, [*opening[:20], 9]]
    options = {"max_tokens": 6, "ignore_eos": True}
    replies = [llm.generate(prompts[0], **options), *llm.generate_many(prompts[1:], **options)]
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = reference.logits(prompt + reply.tokens[:-1], len(prompt) - 1)
        assert (logits.max(axis=1) - logits[range(6), reply.tokens]).max() < 0.01  # a near tie may fall either way
    runs = [run for batch in steps for run in batch.runs]
    assert max(len(batch.runs) for batch in steps) == 3 and any(run.position == 100 for run in runs)
    assert any(run.outputs > 1 for run in runs)
    assert mean_kl(reference.logits(opening), llm.logits(opening)) < 1e-5


def test_the_context_is_stated_and_a_longer_one_refused(tiny):
    llm = ferrule.LLM(tiny, "qnn")
    assert llm.context == 8192 and ferrule.LLM(tiny, "cpu").context == 20000
    with pytest.raises(ferrule.Error, match=r"8,?193.*8,?192"):
        llm.generate([1] * 8193)
    with pytest.raises(ferrule.Error, match="at most 8,192"):
        ferrule.LLM(tiny, "qnn", context=8193)


def test_a_second_start_compiles_nothing_unless_the_cache_is_damaged(tiny, compilations, tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_HOME", str(tmp_path / "a höme"))
    first = ferrule.LLM(tiny, "qnn").logits([1])
    assert len(compilations) == 2  # the layers, and the logits
    np.testing.assert_array_equal(ferrule.LLM(tiny, "qnn").logits([1]), first)
    assert len(compilations) == 2
    entry = next((tmp_path / "a höme" / "qnn").iterdir())
    entry.write_bytes(entry.read_bytes()[:-1])
    np.testing.assert_array_equal(ferrule.LLM(tiny, "qnn").logits([1]), first)
    assert len(compilations) == 3


@pytest.mark.parametrize(
    ("family", "device"),
    [("qwen35moe", "cpu,qnn:htp"), ("lfm2", "qnn:htp"), ("gemma4 with shared caches", "qnn:htp"), ("gpt2", "qnn:htp")],
)
def test_other_families_and_a_split_with_the_cpu(family, device, tmp_path_factory):
    model = f"{generative(family, tmp_path_factory.getbasetemp())[0]}:F32"
    llm, ids = ferrule.LLM(model, "qnn", 1, chunk=8), random_ids(14)
    assert sorted(llm.device.split(",")) == device.split(",")
    assert mean_kl(ferrule.LLM(model, "reference").logits(ids), llm.logits(ids)) < 1e-3


def test_a_codec_decodes_a_stream(tmp_path):
    BUILDERS["mimi"](tmp_path)
    ours, reference = (ferrule.Codec(f"{tmp_path}:F32", device, 1) for device in ("qnn", "reference"))
    codes, decoder = reference.encode(voice(1, 24000)[: 6 * ours.hop], ours.sample_rate).array, ours.decoder()
    audio = np.concatenate([decoder.push(codes[:, :3]), decoder.push(codes[:, 3:]), decoder.flush()])
    assert 40 < decibels(reference.decode(codes), audio) < 90  # the CPU would be closer


def test_plan_shows_what_widening_takes(small_model):
    def planned(device):
        return json.loads(invoke("plan", small_model, "--device", device, "--json").stdout)["devices"][0]

    with ferrule.gguf.open(small_model) as file:
        widened = [each for name, each in file.tensors.items() if "blk" in name and each.type.name.endswith("_K")]
    assert planned("qnn")["weight_bytes"] > 3 * 2 * sum(each.size for each in widened) > planned("cpu")["weight_bytes"]
