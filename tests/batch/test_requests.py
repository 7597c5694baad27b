"""A row means what it means over HTTP, and a bad one fails alone."""

import json
import random
import tracemalloc

import pytest
from openai.types.chat import ChatCompletion
from support.batch import chat, chats, lasting, outcomes, write_rows
from support.server import HELLO, running

import ferrule
from ferrule.batch import request_file
from ferrule.batch.ledger import open_ledger
from ferrule.runtime.scheduler import Scheduler

EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITING = [
    ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 9, "seed": 3, "n": 2, "logprobs": True}),
    ("/v1/chat/completions", {"messages": HELLO, "temperature": 0, "regex": "[a-c]{4}"}),
    ("/v1/completions", {"prompt": ["One", "Two"], "temperature": 0, "echo": True}),
    ("/v1/responses", {"input": "Hi", "instructions": "Be brief.", "seed": 4, "max_output_tokens": 5}),
]


@pytest.mark.parametrize(
    ("model", "requests"),
    [
        (None, WRITING),
        (EMBEDDER, [("/v1/embeddings", {"input": ["Cats purr.", "Dogs"]}), ("/v1/embeddings", {"input": "Bread"})]),
        (RANKER, [("/v1/rerank", {"query": "Who purrs?", "documents": ["Dogs bark.", "Cats purr."]})]),
    ],
)
def test_bodies_are_the_servers_by_url_or_by_shape(batch, small_model, model, requests):
    with running(model := model or small_model) as server:
        expected = [server.post(url, **body) for url, body in requests]
    rows = [{"url": url, "body": body | {"model": "gpt-4o", "stream": True}} for url, body in requests]
    rows += [{"body": body} for _, body in requests]
    results = batch([row | {"custom_id": number} for number, row in enumerate(rows)], model=model)
    assert [lasting(each["response"]["body"]) for each in results] == 2 * lasting(expected)
    assert [(each["custom_id"], each["error"]) for each in results] == [(number, None) for number in range(len(rows))]


def test_a_bad_row_gets_its_own_error_and_the_rest_go_on(batch, monkeypatch):
    monkeypatch.setattr(request_file, "MOST_BODY_BYTES", 5000)
    bad = [
        (b'{"custom_id": "cut", "body": {"mess', "cut", "not valid JSON"),
        (b"[1]", None, "valid dictionary"),
        (b"[1]", None, "valid dictionary"),
        (b'{"custom_id": "latin", "body": {"prompt": "\xe9"}}', "latin", "UTF-8"),
        (b'{"custom_id": "deep", "body": {"prompt": %s}}' % (b"[" * 999 + b"]" * 999), "deep", "recursion"),
        (chat("half", "\ud83d"), "half", "surrogate"),
        ({"body": {"prompt": "x"}}, None, "custom_id: Field required"),
        (chat("first", "again"), "first", "Row 1 already has the custom_id 'first'"),
        (chat("stray") | {"max_tokens": 3}, "stray", "max_tokens"),
        (chat("get") | {"method": "GET"}, "get", "method"),
        (chat("url") | {"url": "/v1/chat/completion"}, "url", "Did you mean /v1/chat/completions"),
        ({"custom_id": "what", "body": {}}, "what", "no `url`"),
        (chat("field", typical_p=0.5), "field", "typical_p"),
        (chat("long", "x" * 2000), "long", "the context holds 1024"),
        (chat("huge", "x" * 12000), "huge", "longer than 5,000 bytes"),
        (chat("embed") | {"url": "/embeddings", "body": {"input": "x"}}, "embed", "cannot embed"),
        ({"custom_id": "next", "body": {"input": "x", "previous_response_id": "resp_1"}}, "next", "any order"),
    ]
    first, *failed, last = results = batch([chat("first"), *(row for row, *_ in bad), chat("last")])
    for number, (result, (_, custom_id, cause)) in enumerate(zip(failed, bad, strict=True), 2):
        assert (result["custom_id"], result["response"], result["error"]["line"]) == (custom_id, None, number)
        assert cause in result["error"]["message"]
    for result in (first, last):
        assert ChatCompletion.model_validate(result["response"]["body"]).usage.completion_tokens == 6
    assert len({each["id"] for each in results}) == len(results)


def test_a_file_as_windows_saves_it(batch, tmp_path):
    batch(rows := chats(3), output="clean.jsonl")
    first, second, third = (json.dumps(row) for row in rows)
    (tmp_path / "in.jsonl").write_text(f"\ufeff{first}\r\n\r\n  \r\n\ufeff{second} \r\n{third}", "utf-8", newline="")
    assert lasting(batch(None)) == outcomes(tmp_path / "clean.jsonl")


@pytest.mark.parametrize(
    "content", [b"", b"\n\n", b"prompt,id\nHi,1\n", json.dumps(chats(2), indent=1).encode(), "{}".encode("utf-16")]
)
def test_a_file_with_no_request_is_refused_before_anything_is_written(batch, tmp_path, content):
    (tmp_path / "in.jsonl").write_bytes(content)
    with pytest.raises(ferrule.Error, match="holds no requests"):
        batch(None)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_the_command_fails_if_every_row_does(batch):
    with pytest.raises(ferrule.Error, match=r"Every row failed.*temperature"):
        batch(chats(2, temperature=-1))


def test_the_batch_stays_full(batch, monkeypatch):
    step, widths = Scheduler.step, []

    def watched(scheduler):
        step(scheduler)
        widths.append(len(scheduler._running))

    monkeypatch.setattr(Scheduler, "step", watched)
    batch([chat(str(n), "x", max_tokens=100 + n % 7 * 20, ignore_eos=True) for n in range(40)], "--parallel=4")
    assert max(widths) == 4
    assert sum(widths) / len(widths) > 3.4  # four at a time, each waiting for the longest, would give 3.1


def test_a_shared_prefix_is_read_once_however_its_rows_are_scattered(batch):
    chance = random.Random(0)
    documents = ["Read this. " * 30 + chance.randbytes(250).hex() for _ in range(12)]  # far more than is kept idle
    rows = [chat(f"{d}/{q}", f"{text} {q}?", max_tokens=1) for q in range(3) for d, text in enumerate(documents)]
    usages = [each["response"]["body"]["usage"] for each in batch(rows, "--parallel=1")]
    assert sum(each["prompt_tokens_details"]["cached_tokens"] > 800 for each in usages) == 24


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(count):
        source = write_rows(tmp_path / "in.jsonl", (chat(n, "Hi") for n in range(count)))  # the parser caches texts
        tracemalloc.start()
        try:
            with open_ledger(request_file.read_requests(source)) as ledger:
                for work in ledger.pending():
                    ledger.place(work.number, 0)
                assert sum(1 for _ in ledger.places()) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(5000) < peak(500) + 50_000
