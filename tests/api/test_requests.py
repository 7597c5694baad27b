"""Prepared requests, log-probabilities, truncation and structured output, on whole models."""

import asyncio
import json
import re
import threading

import jsonschema
import numpy as np
import pytest
import torch
from support.models import SMOL, random_ids

import ferrule
from ferrule.runtime.generation import Generation

ENDLESS = {"max_tokens": None, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {
        "full_name": {"type": "string", "maxLength": 30},
        "age_in_years": {"type": "integer", "maximum": 99},
    },
    "required": ["full_name", "age_in_years"],
}


@pytest.fixture(scope="module")
def llm(small_model):
    with ferrule.LLM(small_model, chunk=16) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def smol():
    with ferrule.LLM(SMOL) as loaded:
        yield loaded


def said(content, role="user"):
    return {"role": role, "content": content}


def test_many_requests_are_read_in_one_thread(llm):
    prompts, threads = [random_ids(5, seed) for seed in range(20)], set()

    async def read(prompt):
        pieces = [piece async for piece in llm.prepare(prompt, max_tokens=20, logprobs=1)]
        threads.update(thread.name for thread in threading.enumerate())
        return ferrule.Reply.of(pieces)

    async def main():
        return await asyncio.gather(*map(read, prompts))

    before = {thread.name for thread in threading.enumerate()}
    for reply, alone in zip(asyncio.run(main()), llm.generate_many(prompts, max_tokens=20, logprobs=1), strict=True):
        assert (reply.text, reply.tokens, reply.logprobs) == (alone.text, alone.tokens, alone.logprobs)
    assert all(name.startswith("ferrule") for name in threads - before)


def test_pieces_are_joined_for_a_reader_that_lags(llm):
    async def main():
        return [piece async for piece in request]

    request = llm.prepare("a", max_tokens=30, ignore_eos=True)
    request.start()
    request._task.wait()
    assert [len(piece.tokens) for piece in asyncio.run(main())] == [30]
    with pytest.raises(ferrule.Error, match="only once"):
        list(request)


def test_cancelling_the_reader_cancels_the_request(small_model):
    async def main():
        async def read():
            async for _ in request:
                reader.cancel()

        await asyncio.wait([reader := asyncio.create_task(read())])

    request = ferrule.LLM(small_model, context=1 << 20).prepare("a", **ENDLESS)
    asyncio.run(main())
    assert request._task.ended.wait(30) and not request._task.complete


@pytest.mark.parametrize("max_tokens", [0, 6])
def test_log_probabilities_are_those_of_the_logits_whatever_the_sampling(llm, max_tokens):
    llm.generate(prompt := random_ids(50), 1)  # a cached prompt must be scored all the same
    options = {"temperature": 2, "seed": 1, "logit_bias": {7: 3}, "logprobs": 3, "prompt_logprobs": True}
    reply = llm.generate(prompt, max_tokens, ignore_eos=True, **options)
    expected = torch.tensor(llm.logits(prompt + reply.tokens)).log_softmax(-1)
    first, *scored = reply.prompt_logprobs + reply.logprobs
    assert [each.token for each in (first, *scored)] == prompt + reply.tokens and first.logprob is None
    for each, row in zip(scored, expected, strict=False):
        assert each.logprob == pytest.approx(row[each.token].item(), abs=1e-5)
        assert [other.token for other in each.alternatives] == row.topk(3).indices.tolist()
    assert b"".join(each.bytes for each in reply.logprobs).decode(errors="replace") == llm.detokenize(reply.tokens)


def test_a_prompt_is_truncated_only_on_request(small_model):
    llm, ids = ferrule.LLM(small_model, context=100), random_ids(101)
    with pytest.raises(ferrule.PromptTooLong) as refusal:
        llm.prepare(ids)
    assert (refusal.value.tokens, refusal.value.context) == (101, 100)
    usage = llm.generate(ids, 10, truncate=True).usage
    assert (usage.prompt_tokens, usage.truncated_tokens) == (90, 11)
    assert llm.prepare(ids, max_tokens=10, truncate=True).prompt_ids == ids[11:]

    turns = [said(f"{number}", role) for number in range(9) for role in ("user", "assistant")]
    request = llm.prepare([said("rule", "system"), *turns, said("last")], truncate=True)
    assert request.prompt_ids == llm.prompt_ids([said("rule", "system"), *turns[-2:], said("last")])
    with pytest.raises(ferrule.PromptTooLong):
        llm.prepare([said("a" * 200)], truncate=True)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.2, "seed": 3}, {"temperature": 1, "top_k": 5, "seed": 3}])
def test_a_structured_reply_is_the_same_speculated_or_not_and_batched_or_alone(smol, sampling, monkeypatch):
    def counted(task, logits, draft):
        drafts.append(draft)
        consume(task, logits, draft)

    chats, options = [[said(f"Invent a {job}.")] for job in ("pilot", "cook")], {"schema": SCHEMA, **sampling}
    alone = [smol.chat(chat, speculate=False, **options) for chat in chats]
    drafts, consume = [], Generation.consume
    monkeypatch.setattr(Generation, "consume", counted)
    assert [reply.tokens for reply in smol.generate_many(chats, **options)] == [reply.tokens for reply in alone]
    assert any("in_years" in smol.detokenize(draft) for draft in drafts)
    for reply in alone:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert reply.finish_reason == "stop"
    assert smol.chat(chats[0], max_tokens=4, **options).finish_reason == "length"


def test_a_grammar_samples_as_if_the_other_tokens_were_banned(llm):
    banned = {token: -np.inf for token in range(258) if not re.fullmatch("[a-h]+", llm.detokenize([token]))}
    for sampling in ({}, {"top_k": 4}, {"top_p": 0.7}, {"min_p": 0.3}, {"temperature": 0}):
        options = {"max_tokens": 40, "temperature": 1.5, "seed": 2} | sampling
        expected = llm.generate("x", logit_bias=banned, **options).tokens
        assert llm.generate("x", regex="[a-h]{99}", **options).tokens == expected


def test_which_stop_string_ended_the_reply_and_what_a_model_can_do(smol):
    assert smol.generate("1, 2, 3,", stop=["9", " 5"]).stop_string == " 5"
    assert smol.capabilities == {"chat", "tools"}
    with pytest.raises(ferrule.Error, match="tools needs messages"):
        smol.generate("a", tools=[{"name": "f"}])
