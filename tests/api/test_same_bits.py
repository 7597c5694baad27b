"""A token's logits depend on its history and on nothing else."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.models import PROSE, SMOL, random_ids, watch_steps

import ferrule
from ferrule.jit.targets import available_targets

IDS = random_ids(600)


@pytest.fixture(params=available_targets(), ids=str)
def target(request, monkeypatch):
    monkeypatch.setenv("FERRULE_CPU_TARGET", request.param.name)


def test_threads_and_chunks(small_model, target):
    expected = ferrule.LLM(small_model, threads=1, chunk=600).logits(IDS)
    for threads, chunk in ((2, 1), (3, 7), (8, 64), (2, 333)):
        np.testing.assert_array_equal(ferrule.LLM(small_model, threads=threads, chunk=chunk).logits(IDS), expected)


@pytest.mark.parametrize("shared", [9, 64, 100, 299, 300])
def test_cache_hits(small_model, target, shared, monkeypatch):
    expected, llm = ferrule.LLM(small_model).logits(IDS), ferrule.LLM(small_model)
    llm.logits(IDS[:shared] + [257] * (300 - shared))
    steps = watch_steps(llm, monkeypatch)
    np.testing.assert_array_equal(llm.logits(IDS, first=400), expected[400:])
    assert steps[0].runs[0].position == shared


def test_company(small_model, target):
    sequences = [random_ids(length, seed=length) for length in (1, 3, 70, 129, 300, 520)]
    expected, llm = [ferrule.LLM(small_model).logits(ids) for ids in sequences], ferrule.LLM(small_model, chunk=100)
    company = llm.stream([1], max_tokens=None, ignore_eos=True)
    next(company)
    with ThreadPoolExecutor(len(sequences)) as threads:
        for actual, alone in zip(threads.map(llm.logits, sequences), expected, strict=True):
            np.testing.assert_array_equal(actual, alone)


def test_real_weights():
    llm = ferrule.LLM(SMOL)
    ids = llm.tokenize(PROSE * 3)
    expected = llm.logits(ids)
    np.testing.assert_array_equal(llm.logits(ids, first=len(ids) - 1), expected[-1:])
    np.testing.assert_array_equal(ferrule.LLM(SMOL, threads=1, chunk=11).logits(ids), expected)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.7, "seed": 3, "top_k": 20, "frequency_penalty": 0.01}], ids=str
)
def test_a_reply_is_the_same_cold_cached_among_others_and_with_speculation(options, monkeypatch):
    llm, options = ferrule.LLM(SMOL), options | {"max_tokens": 60, "ignore_eos": True}
    prompt = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, " * 6 + "Monday,"
    cold = llm.generate(prompt, speculate=False, **options)
    steps = watch_steps(llm, monkeypatch)
    cached = llm.generate(prompt, **options)
    assert len(steps) < 30
    assert (cold.usage.cached_tokens, cached.usage.cached_tokens) == (0, cold.usage.prompt_tokens - 1)
    among = llm.generate_many(["One", prompt, PROSE[:99]], **options)[1]
    assert cold.tokens == cached.tokens == among.tokens
