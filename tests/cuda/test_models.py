"""Small seeded models from end to end, against the reference back end."""

import numpy as np
import pytest
from support.codecs import BUILDERS, voice
from support.cuda import FULL, device_name
from support.families import GENERATIVE, generative
from support.models import decibels, mean_kl, random_ids, seeded_llama

import ferrule

FAMILIES = list(GENERATIVE) if FULL else ["qwen35moe"]  # which has attention, experts and the delta rule


def interpreted():
    return device_name() == "cuda:interpreter"


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, tmp_path_factory):
    """A prompt in two steps, the second of one row. On a card it is longer than any window."""
    model, chunk = f"{generative(name, tmp_path_factory.getbasetemp())[0]}:F16", 8 if interpreted() else 128
    ids = random_ids(chunk + 1 if interpreted() else 2 * chunk + 1)
    expected, actual = (ferrule.LLM(model, each, chunk=chunk).logits(ids) for each in ("reference", device_name()))
    assert mean_kl(expected, actual) < 1e-3 and np.median(list(map(decibels, expected, actual))) > 45


def test_shortlists_give_the_tokens_that_whole_rows_do(tmp_path, monkeypatch):
    device_name()
    from ferrule.backends.cuda.program import CudaProgram

    seeded_llama(tmp_path, num_hidden_layers=1)
    model = f"{tmp_path}:F16"
    counts, shortlists = [], CudaProgram.shortlists
    monkeypatch.setattr(CudaProgram, "shortlists", lambda *given: counts.append(given[-1]) or shortlists(*given))
    options = {"max_tokens": 2, "temperature": 2, "top_k": 5, "seed": 0, "ignore_eos": True, "speculate": False}
    whole = ferrule.LLM(model, device_name()).generate([7], logprobs=0, **options)
    assert not counts
    assert ferrule.LLM(model, device_name()).generate([7], **options).tokens == whole.tokens
    assert len(counts) == 2 and max(counts) < 16
    expected = ferrule.LLM(model, "reference").generate([7], logprobs=0, **options)
    assert abs(whole.logprobs[0].logprob - expected.logprobs[0].logprob) < 0.01


@pytest.mark.parametrize("name", BUILDERS if FULL else ["mimi"])
def test_codec(name, tmp_path):
    BUILDERS[name](tmp_path)
    ours, reference = (ferrule.Codec(f"{tmp_path}:F16", each) for each in (device_name(), "reference"))
    if name in ("xcodec2", "neucodec"):  # which only decode
        codes = np.arange(3 if interpreted() else 50, dtype=np.int32)[None]
        assert decibels(reference.decode(codes), ours.decode(codes)) > 50
        return
    audio = voice(0.07 if interpreted() else 2, reference.sample_rate)
    latents = reference.encode_latents(audio, reference.sample_rate)
    assert decibels(reference.decode_latents(latents), ours.decode_latents(latents)) > 50
    if FULL:
        assert decibels(latents, ours.encode_latents(audio, ours.sample_rate)) > 50
