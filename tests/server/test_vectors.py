"""Embeddings and ranks, on two real MiniLMs."""

import threading

import numpy as np
import ollama
import openai
import pytest
from support.server import running, until

import ferrule

EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Bread needs yeast.", "Paris is the capital of France.", "Cats purr."]


@pytest.fixture(scope="module")
def server(files):
    with running(EMBEDDER, RANKER, files / "small.gguf") as started:
        yield started


def test_embeddings_are_those_in_process(server):
    with ferrule.LLM(EMBEDDER, threads=1) as llm:
        expected, raw = llm.embed(TEXTS), llm.embed(TEXTS[:1], normalize=False)
        tokens = sum(len(llm.tokenize(text)) + 2 for text in TEXTS)
    lenient = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")  # it asks for base64, which its types lack
    for client, fields in ((lenient, {}), (server.openai, {"encoding_format": "float"})):
        answer = client.embeddings.create(model=EMBEDDER, input=TEXTS, **fields)
        assert np.array_equal([each.embedding for each in answer.data], expected)
        assert answer.usage.prompt_tokens == tokens
    assert np.array_equal(server.ollama.embed(EMBEDDER, TEXTS).embeddings, expected)
    assert np.array_equal(server.ollama.embeddings(EMBEDDER, TEXTS[0]).embedding, raw[0])
    (short,) = server.ollama.embed(EMBEDDER, TEXTS[0], dimensions=8).embeddings
    assert short == pytest.approx(expected[0, :8] / np.linalg.norm(expected[0, :8]))
    assert server.ollama.embed(EMBEDDER, "").embeddings == []
    assert server.ollama.show(EMBEDDER).capabilities == ["embedding"]


def test_a_long_text_is_cut_only_on_request(server):
    with pytest.raises(ollama.ResponseError, match=r"Text 1 comes to 602 tokens"):
        server.ollama.embed(EMBEDDER, ["a", "word " * 600])
    answer = server.post("/api/embed", model=EMBEDDER, input="word " * 600, truncate=True)
    assert answer["prompt_eval_count"] + answer["truncated_tokens"] == 602


def test_rerank(server):
    answer = server.post("/v1/rerank", model=RANKER, query="France?", documents=TEXTS, top_n=2, return_documents=True)
    with ferrule.LLM(RANKER, threads=1) as llm:
        scores = llm.rerank("France?", TEXTS)
    assert [each["relevance_score"] for each in answer["results"]] == sorted(scores, reverse=True)[:2]
    assert (answer["results"][0]["index"], answer["results"][0]["document"]) == (1, {"text": TEXTS[1]})


def test_mistakes_are_named(server):
    assert "cannot embed" in server.refusal("/v1/embeddings", model="small", input="a")
    assert "cannot generate" in server.refusal("/v1/completions", model=EMBEDDER, prompt="a")
    assert "check_embedding_ctx_length" in server.refusal("/v1/embeddings", model=EMBEDDER, input=[[1, 2]])
    assert "384" in server.refusal("/v1/embeddings", model=EMBEDDER, input="a", dimensions=385)
    assert "2048" in server.refusal("/v1/embeddings", model=EMBEDDER, input=["a"] * 2049)
    assert "name a model" in server.refusal("/v1/embeddings", input="a")


def test_a_client_that_leaves_is_cancelled_within_a_step(server, gate):
    with server.begin("/v1/embeddings", model=EMBEDDER, input=["word " * 200] * 50):
        until(lambda: gate.arrivals)
    until(lambda: server.metric("requests_under_way") == 0)
    gate.open()
    until(lambda: "ferrule" not in (thread.name for thread in threading.enumerate()))
    assert gate.arrivals == 1
