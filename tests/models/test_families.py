"""Each family against transformers, through both converters and both engines."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.families import GENERATIVE, WINDOWS_LOST_IN_CONVERTING, WINDOWS_LOST_IN_RUNNING, generative
from support.models import PROSE, decibels, expected_logits, mean_kl, random_ids
from support.peer import converted_by_llama_cpp, llama_cpp_predictions

import ferrule
from ferrule.store.resolve import resolve

IDS = random_ids(300)  # longer than any window
pytestmark = pytest.mark.parametrize("name", GENERATIVE)


@pytest.fixture
def family(name, tmp_path_factory):
    return generative(name, tmp_path_factory.getbasetemp())


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_our_converter_into_our_engine(family, device):
    folder, model = family
    assert decibels(expected_logits(model, IDS), ferrule.LLM(f"{folder}:F32", device, chunk=128).logits(IDS)) > 90


def test_quantized(family):
    folder, model = family
    bound = 0.05 if "experts" in str(model) else 0.01  # rounding turns some close choices between random experts
    assert mean_kl(expected_logits(model, IDS), ferrule.LLM(f"{folder}:Q8_0").logits(IDS)) < bound


def test_a_cache_of_bytes(family):
    folder, model = family
    logits = ferrule.LLM(f"{folder}:F32", "reference", cache_type="Q8_0").logits(IDS)
    assert 0 < mean_kl(expected_logits(model, IDS), logits) < 0.01


def test_llama_cpps_converter_into_our_engine(family, name, tmp_path):
    folder, model = family
    ids = IDS[:70] if name in WINDOWS_LOST_IN_CONVERTING else IDS
    llm = ferrule.LLM(converted_by_llama_cpp(folder, tmp_path / "theirs.gguf"))
    assert decibels(expected_logits(model, ids), llm.logits(ids)) > 90


def test_our_converter_into_llama_cpp(family, name, tmp_path):
    folder, model = family
    if "exact YaRN" in name:
        pytest.skip("llama.cpp always rounds the ends of YaRN's ramp")
    length = 64 if name in WINDOWS_LOST_IN_RUNNING else 256
    ids, theirs = llama_cpp_predictions(resolve(f"{folder}:F32"), PROSE * 2, tmp_path, length=length)
    expected = expected_logits(model, ids)[length // 2 : -1]
    assert decibels(*(each - each.mean(axis=1, keepdims=True) for each in (expected, theirs))) > 45


def test_same_bits_under_chunking_batching_and_prefix_reuse(family):
    path = f"{family[0]}:Q8_0"
    expected, llm = ferrule.LLM(path, threads=1).logits(IDS), ferrule.LLM(path, chunk=37)
    np.testing.assert_array_equal(ferrule.LLM(path, chunk=1).logits(IDS), expected)
    company = llm.stream([1], max_tokens=None, ignore_eos=True)
    next(company)
    with ThreadPoolExecutor(3) as threads:
        for actual in threads.map(llm.logits, [IDS[:65], IDS[:200], IDS[:131]]):  # each is long for LongRoPE
            np.testing.assert_array_equal(actual, expected[: len(actual)])
    company.close()
    assert llm.generate(IDS[:195] + [0] * 9, max_tokens=1).usage.cached_tokens >= 184
    np.testing.assert_array_equal(llm.logits(IDS, first=250), expected[250:])
