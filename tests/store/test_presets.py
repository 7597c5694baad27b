"""A stored model brings its system prompt, messages, parameters and adapters wherever it is used."""

import numpy as np
import pytest
from support.command_line import invoke, spawn
from support.ollama_store import add_model, digest_of
from support.samples import foreign_file, noise

import ferrule
from ferrule.store import catalog

QUESTION = {"role": "user", "content": "Why?"}
SYSTEM = {"role": "system", "content": "Be brief."}
EXAMPLES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]


@pytest.fixture(scope="module")
def plain(small_model):
    return ferrule.LLM(small_model)


def test_the_system_prompt_and_the_messages_open_each_chat(ollama_store, small_model, plain):
    add_model(ollama_store, "tuned:latest", small_model, system=SYSTEM["content"], messages=EXAMPLES)
    llm, own = ferrule.LLM("Tuned"), {"role": "system", "content": "Ramble."}
    assert llm.prompt_ids([QUESTION]) == plain.prompt_ids([SYSTEM, *EXAMPLES, QUESTION])
    assert llm.prompt_ids([own, QUESTION]) == plain.prompt_ids([own, *EXAMPLES, QUESTION])
    assert llm.prompt_ids("Why?") == plain.prompt_ids("Why?")


def test_parameters_apply_unless_the_call_gives_its_own(ollama_store, small_model, plain):
    sampled = {"temperature": 2.0, "seed": 3, "top_k": 30}
    expected = plain.chat([QUESTION], max_tokens=80, **sampled)
    stop = next(letter for letter in expected.text[20:] if letter.isascii() and letter not in expected.text[:20])
    add_model(ollama_store, "warm:latest", small_model, params=sampled | {"num_predict": 80, "num_ctx": 2})
    add_model(ollama_store, "short:latest", small_model, params=sampled | {"stop": [stop]})
    llm = ferrule.LLM("warm")
    assert llm.chat([QUESTION]).tokens == expected.tokens and len(expected.tokens) > 64
    assert "".join(piece.text for piece in llm.stream([QUESTION])) == expected.text
    assert llm.generate([QUESTION], 64, 0).tokens == plain.chat([QUESTION]).tokens
    assert ferrule.LLM("short").chat([QUESTION]).text == expected.text.partition(stop)[0]

    def printed(*arguments):
        return invoke("run", *arguments, "Why?").stdout

    assert printed("warm") == printed(small_model, "--max-tokens=80", "--temperature=2", "--seed=3", "--top-k=30")
    assert printed("warm", "--temperature=0") == printed(small_model, "--max-tokens=80") != printed("warm")


def test_adapters_come_with_their_model_and_its_copies(ollama_store, small_model, plain, tmp_path, home):
    factors = {"blk.0.attn_v.weight.lora_a": noise(2, 256), "blk.0.attn_v.weight.lora_b": noise(64, 2) * 99}
    lora = foreign_file(tmp_path / "lora.gguf", {"general.type": "adapter", "adapter.type": "lora"}, factors)
    add_model(ollama_store, "adapted:latest", small_model, adapter=lora)
    add_model(ollama_store, "base:latest", small_model)
    catalog.add_blob(digest := digest_of(lora.read_bytes()), [lora.read_bytes()])
    expected = ferrule.LLM(small_model, "reference", adapters=lora).logits([1, 2])
    assert abs(expected - plain.logits([1, 2])).max() > 0.3
    for model in ("adapted", catalog.copy("adapted", "a"), catalog.create("b", source="base", adapters={"x": digest})):
        np.testing.assert_array_equal(ferrule.LLM(model, "reference").logits([1, 2]), expected)


def test_a_name_that_is_nowhere_says_how_to_get_it():
    result = spawn("run", "llama3.2", "Hello")
    assert result.returncode == 1 and "`ollama pull llama3.2`" in result.stderr
