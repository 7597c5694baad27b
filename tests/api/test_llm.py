import gc
import multiprocessing
import shutil
import threading
import weakref

import numpy as np
import pytest
from support.models import SMOL, random_ids

import ferrule
from ferrule.backends.cpu.backend import CpuBackend

ENDLESS = {"max_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(small_model):
    with ferrule.LLM(small_model) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def smol():
    with ferrule.LLM(SMOL) as loaded:
        yield loaded


def test_chat_answers_and_its_next_turn_reuses_the_history(smol):
    messages = [{"role": "user", "content": "What is the capital of Italy? Answer briefly."}]
    reply = smol.chat(messages, max_tokens=200)
    assert "Rome" in reply.text and reply.finish_reason == "stop"
    assert smol.detokenize(reply.tokens) == reply.text and reply.usage.completion_tokens == len(reply.tokens)
    messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "And of Spain?"}]
    assert smol.chat(messages, max_tokens=1).usage.cached_tokens == reply.usage.total_tokens


def test_greedy_tokens_follow_the_logits(llm):
    prompt = random_ids(30)
    reply = llm.generate(np.array(prompt), max_tokens=50, ignore_eos=True)
    assert reply.tokens == llm.logits(prompt + reply.tokens)[29:-1].argmax(axis=1).tolist()
    assert (reply.finish_reason, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("length", 30, 80)


@pytest.mark.parametrize("max_tokens", [0, 1, 2, 3, 41])
def test_a_stream_joins_to_the_reply_also_inside_characters(llm, max_tokens):
    options = {"max_tokens": max_tokens, "temperature": 3, "seed": 1, "ignore_eos": True}
    pieces, reply = list(llm.stream("é", **options)), llm.generate("é", **options)
    assert "".join(piece.text for piece in pieces) == reply.text
    assert [token for piece in pieces for token in piece.tokens] == reply.tokens and len(reply.tokens) == max_tokens
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


def test_a_stop_string_across_tokens(smol):
    whole = smol.generate("1, 2, 3, 4,", max_tokens=20).text
    reply = smol.generate("1, 2, 3, 4,", max_tokens=20, stop=["6, 7", "5, 9"])
    assert (reply.text, reply.finish_reason) == (whole[: whole.index("6, 7")], "stop")


def test_the_end_token_stops_unless_it_is_ignored(llm):
    forced = {"logit_bias": {257: 1000}, "max_tokens": 3}
    stopped = llm.generate("a", **forced)
    assert (stopped.text, stopped.tokens, stopped.finish_reason) == ("", [], "stop")
    assert llm.generate("a", ignore_eos=True, **forced).tokens == [257] * 3


def test_the_context_bounds_prompt_and_reply(small_model):
    llm = ferrule.LLM(small_model, context=70)
    reply = llm.generate(random_ids(60), **ENDLESS)
    assert (len(reply.tokens), reply.finish_reason) == (11, "length")
    with pytest.raises(ferrule.Error, match="71 tokens, and the context holds 70"):
        llm.generate(random_ids(71))


def test_more_prompts_than_run_at_once_come_back_in_order(llm):
    prompts = [random_ids(1 + seed % 9, seed) for seed in range(150)]
    replies = llm.generate_many(prompts, max_tokens=4)
    assert [reply.tokens for reply in replies] == [llm.generate(prompt, max_tokens=4).tokens for prompt in prompts]
    assert llm.generate_many([]) == []


def test_leaving_a_stream_cancels_it(small_model):
    llm = ferrule.LLM(small_model, context=1 << 20)
    pieces = llm.stream("a", **ENDLESS)
    next(pieces)
    thread = llm._engine._thread
    del pieces
    thread.join(30)
    assert not thread.is_alive()


def test_closing_fails_running_requests_and_later_ones(small_model):
    llm = ferrule.LLM(small_model, context=1 << 20)
    pieces = llm.stream("a", **ENDLESS)
    next(pieces)
    llm.close()
    for late in (lambda: list(pieces), lambda: llm.generate("a")):
        with pytest.raises(ferrule.Error, match="closed"):
            late()


def test_a_dropped_model_gives_its_memory_back(small_model):
    llm = ferrule.LLM(small_model)
    llm.generate("a", max_tokens=1)
    program = weakref.ref(llm._engine._scheduler._program)
    del llm
    for thread in threading.enumerate():
        if thread.name == "ferrule":
            thread.join(30)
    gc.collect()
    assert program() is None


def test_a_reply_that_outgrows_memory_is_kept(small_model, monkeypatch):
    llm = ferrule.LLM(small_model)
    llm.generate(random_ids(100), np.uint8(1))
    monkeypatch.setattr(CpuBackend, "free_memory", lambda _: 0)
    reply = llm.generate(random_ids(120, seed=1), **ENDLESS)
    assert (len(reply.tokens), reply.finish_reason) == (9, "length")
    with pytest.raises(ferrule.Error, match="Out of memory"):
        llm.generate(random_ids(129))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_process_works_or_says_why_not(small_model):
    llm, processes = ferrule.LLM(small_model, context=1 << 20), multiprocessing.get_context("fork")

    def in_a_child():
        def attempt():
            try:
                results.put(llm.generate("a", 5).tokens)
            except ferrule.Error as error:
                results.put(str(error))

        results = processes.Queue()
        processes.Process(target=attempt, daemon=True).start()
        return results.get(timeout=60)

    expected = llm.generate("a", 5).tokens
    assert in_a_child() == expected
    pieces = llm.stream("a", **ENDLESS)
    next(pieces)
    assert "after forking" in in_a_child()


def test_folders_with_spaces_and_other_letters(small_model, tmp_path, monkeypatch, llm):
    (folder := tmp_path / "模型 и кэш").mkdir()
    monkeypatch.setenv("FERRULE_HOME", str(folder))
    moved = ferrule.LLM(shutil.copy(small_model, folder / "мой model.gguf"))
    assert moved.generate("a").tokens == llm.generate("a").tokens


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.logits([]), "empty"),
        (lambda llm: llm.logits([1, 258]), "from 0 to 257, not 258"),
        (lambda llm: llm.logits([-1]), "not -1"),
        (lambda llm: llm.logits([1.5]), "whole number"),
        (lambda llm: llm.logits("text"), "list of token ids"),
        (lambda llm: llm.logits([1], first=1), "first must be"),
        (lambda llm: llm.generate(b"bytes"), "list of token ids"),
        (lambda llm: llm.generate("a", temprature=1), "Did you mean temperature"),
        (lambda llm: llm.generate("a", temperature=float("nan")), "temperature must be"),
        (lambda llm: llm.generate("a", top_p=1.5), "from 0 to 1"),
        (lambda llm: llm.generate("a", max_tokens=-2), "max_tokens must be"),
        (lambda llm: llm.generate("a", logit_bias={999: 1}), "token id in logit_bias"),
        (lambda llm: llm.generate("a", logit_bias=dict.fromkeys(range(258), -np.inf)), "every token"),
        (lambda llm: llm.generate("a", ignore_eos="false"), "True or False"),
        (lambda llm: llm.stream("a", stop=[""]), "Stop strings"),
        (lambda llm: llm.generate_many("one"), "list of prompts"),
        (lambda llm: llm.chat("hello"), "list of dicts"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}], tools=[{}]), "tools"),
        (lambda llm: ferrule.LLM(llm.path, device="tpu"), "Unknown device 'tpu'"),
        (lambda llm: ferrule.LLM(llm.path, threads=0), "number of threads"),
        (lambda llm: ferrule.LLM(llm.path, context=0), "context must be"),
    ],
)
def test_mistakes_are_named(llm, call, message):
    with pytest.raises(ferrule.Error, match=message):
        call(llm)


def test_closing_gives_the_weights_back_at_once(small_model):
    llm = ferrule.LLM(small_model)
    llm.generate("abc", 3)
    program = weakref.ref(llm._engine._scheduler._program)
    gc.disable()
    try:
        llm.close()
        assert program() is None
    finally:
        gc.enable()
