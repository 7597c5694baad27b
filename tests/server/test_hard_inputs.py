"""Ordinary requests that break other servers, through every API that can make them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.command_line import invoke
from support.ollama_store import add_model
from support.server import HELLO, running, until

from ferrule.runtime.generation import Generation
from ferrule.server import answers

CHATS = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
RAW = "/v1/completions", "/api/generate"
_TEXTS = {"content", "text", "delta", "response"}


def body(path, text, limit=50, stop=None, **others):
    """A greedy request."""
    messages, stop = [{"role": "user", "content": text}], stop and [stop]
    usual = {"temperature": 0, "max_tokens": limit}
    options = {"options": {"temperature": 0, "num_predict": limit, "stop": stop}}
    fields = {
        "/v1/chat/completions": usual | {"messages": messages, "stop": stop},
        "/v1/completions": usual | {"prompt": text, "stop": stop},
        "/v1/responses": {"input": text, "temperature": 0, "max_output_tokens": limit},
        "/v1/messages": usual | {"messages": messages, "stop_sequences": stop},
        "/api/chat": options | {"messages": messages},
        "/api/generate": options | {"prompt": text, "raw": True},
    }
    return {"model": "small", "stream": False} | fields[path] | others


def words(value):
    """The text in any API's answer, or in one of its events."""
    if isinstance(value, list):
        return "".join(map(words, value))
    if not isinstance(value, dict) or value.get("type", "").endswith((".done", ".completed", ".incomplete")):
        return ""
    return "".join(each if isinstance(each, str) and key in _TEXTS else words(each) for key, each in value.items())


def said(server, path, request):
    response = server.http.post(path, json=request)
    assert response.status_code == 200, response.text
    lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
    return words([json.loads(line) for line in lines if line.startswith("{")])


everywhere = pytest.mark.parametrize("path", CHATS + RAW)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@everywhere
@both_ways
def test_a_character_across_four_tokens_or_cut_by_the_limit(server, script, path, stream):
    script("a😀b😀")
    assert said(server, path, body(path, "Hi", stream=stream)) == "a😀b😀"
    assert said(server, path, body(path, "Hi", 8, stream=stream)) == "a😀b\ufffd"


@pytest.mark.parametrize("path", [each for each in CHATS + RAW if each != "/v1/responses"])
@both_ways
def test_a_stop_string_across_tokens_after_a_false_start(server, script, path, stream):
    script("aENxbENDc")
    assert said(server, path, body(path, "Hi", stop="END", stream=stream)) == "aENxb"


@pytest.mark.parametrize("path", CHATS)
def test_a_quoted_end_of_turn_stays_text(server, llm, path, monkeypatch):
    seen, start = [], Generation.__init__
    monkeypatch.setattr(Generation, "__init__", lambda task, *given: start(task, *given) or seen.append(task.tokens))
    said(server, path, body(path, "a<|endoftext|>b", 0))
    assert seen[0].count(llm.tokenize("<|endoftext|>", controls=True)[0]) == 1
    assert "a<|endoftext|>b" in llm.detokenize(seen[0])


@everywhere
@both_ways
def test_a_prompt_one_token_over_the_context(server, llm, path, stream):
    room = llm.context - (len(llm.prompt_ids([{"role": "user", "content": ""}])) if path in CHATS else 0)
    said(server, path, body(path, "x" * room, stream=stream))
    message = server.refusal(path, **body(path, "x" * (room + 1), stream=stream))
    assert "2049" in message and "2048" in message


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/api/chat"])
@both_ways
def test_truncation_on_request_is_reported(server, path, stream):
    turns = [{"role": "user", "content": "x" * 3000}, {"role": "assistant", "content": "OK"}, *HELLO]
    asked = {"truncation": "auto", "input": turns} if path == "/v1/responses" else {"truncate": True}
    asked |= {"messages": turns} if "chat" in path else {}
    response = server.http.post(path, json=body(path, "x" * 3000, 1, stream=stream, **asked))
    assert response.status_code == 200 and '"truncated_tokens":' in response.text


@everywhere
def test_long_runs_of_one_letter_and_broken_text_are_refused_clearly(server, path):
    for letter in "a\n":
        assert "131" in server.refusal(path, **body(path, "x" + letter * 131_072))
    for broken in (rb"\ud83d", b"\xf0\x9f"):
        response = server.http.post(path, content=json.dumps(body(path, "HERE")).encode().replace(b"HERE", broken))
        assert response.status_code == 400 and "UTF-8" in response.text


def test_the_same_reply_cold_cached_and_among_others(server, llm):
    prompt = "Once there was " * 12
    request = {"model": "small", "prompt": prompt, "seed": 9, "max_tokens": 40}
    cold, cached = (server.post("/v1/completions", **request) for _ in range(2))
    assert cached["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prompt) - 1
    with ThreadPoolExecutor(12) as pool:
        mixed = [request | ({"prompt": prompt[index:], "seed": index} if index % 2 else {}) for index in range(12)]
        crowd = list(pool.map(lambda each: server.post("/v1/completions", **each), mixed))
    assert set(map(words, [cold, cached, *crowd[::2]])) == {llm.generate(prompt, 40, 1, 9).text}


@pytest.fixture(scope="module")
def narrow(files):
    with running(files / "small.gguf", parallel=1, context=2048) as started:
        yield started


@pytest.mark.parametrize("path", CHATS)
@both_ways
@pytest.mark.parametrize("steps", [1, 6], ids=["in the prompt", "generating"])
def test_a_client_that_leaves_is_cancelled_within_a_step(narrow, llm, gate, script, path, stream, steps):
    script("abcdefghijklmnopqrstuvwxyz")
    with narrow.begin(path, **body(path, f"{path}{stream}{steps}" + "x" * 1200, stream=stream)):
        gate.permits.release(steps)
        until(lambda: gate.arrivals == steps + 1)
    until(lambda: narrow.metric("requests_under_way") == 0)
    gate.open()
    until(lambda: "ferrule" not in (thread.name for thread in threading.enumerate()))
    assert gate.arrivals == steps + 1  # the step that was waiting found nothing to do


@both_ways
def test_a_client_that_leaves_the_queue_never_runs_and_the_next_is_right(narrow, llm, gate, stream):
    path, before = "/v1/completions", narrow.metric("replies_total", end="cancelled")
    second = "YZ"[stream] * 100
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(said, narrow, path, body(path, "First", 5))
        until(lambda: gate.arrivals == 1)
        with narrow.begin(path, **body(path, second, stream=stream)):
            until(lambda: narrow.server.service.residents.in_memory[0].turns.statistics().tasks_waiting == 1)
        until(lambda: narrow.metric("replies_total", end="cancelled") == before + 1)
        gate.open()
        assert first.result() == llm.generate("First", 5).text
    again = narrow.post(path, **body(path, second, 9))
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert words(again) == llm.generate(second, 9).text


@everywhere
def test_an_error_in_the_middle_of_a_stream_is_its_last_event(server, monkeypatch, path):
    consume = Generation.consume
    monkeypatch.setattr(Generation, "consume", lambda task, logits, draft: consume(task, logits * float("nan"), draft))
    assert "not finite" in server.http.post(path, json=body(path, "Hi", stream=True)).text.strip().split("\n")[-1]
    assert "not finite" in server.refusal(path, **body(path, "Hi"))


@pytest.mark.parametrize(
    "path, field",
    [
        *((path, {"wizardry": 1}) for path in CHATS + RAW),
        ("/v1/chat/completions", {"typical_p": 0.5}),
        ("/v1/chat/completions", {"n": 129}),
        ("/v1/chat/completions", {"temperature": -1}),
        ("/v1/chat/completions", {"top_logprobs": 2}),
        ("/v1/chat/completions", {"tool_choice": {"function": {"name": "none"}}}),
        ("/v1/responses", {"tool_choice": {"type": "function", "name": "auto"}}),
        ("/v1/messages", {"tool_choice": {"type": "tool", "name": "none"}}),
        ("/v1/completions", {"suffix": "end"}),
        ("/v1/completions", {"best_of": 2}),
        ("/v1/responses", {"background": True}),
        ("/v1/messages", {"mcp_servers": [{}]}),
        ("/api/generate", {"images": ["AA=="]}),
        ("/api/generate", {"template": "{{ .Prompt }}!"}),
        ("/api/chat", {"keep_alive": "soon"}),
        *(("/api/chat", {"options": {name: 2}}) for name in ("mirostat", "typical_p", "wizardry")),
    ],
    ids=str,
)
def test_a_field_that_is_not_honoured_is_refused_by_name(server, path, field):
    assert next(iter(field.get("options", field))) in server.refusal(path, **body(path, "Hi") | field)


def test_harmless_fields_nulls_and_curls_content_type(server, llm):
    request = body(
        "/v1/chat/completions", "Hello", 5, user="u", store=True, metadata={}, typical_p=1, tools=None, audio=None
    )
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = server.http.post("/chat/completions", content=json.dumps(request).encode("utf-8-sig"), headers=headers)
    assert words(response.json()) == llm.chat(HELLO, max_tokens=5).text


def test_limits_on_choices_and_depth(server):
    assert "128" in server.refusal("/v1/completions", model="small", prompt=["a"] * 65, n=2)
    schema = {}
    for _ in range(150):
        schema = {"items": schema}
    assert "deep" in server.refusal("/api/chat", model="small", messages=HELLO, format=schema)
    assert server.http.post("/api/chat", content=b"[" * 100_000).status_code == 400
    assert "brackets" in server.refusal("/api/chat", 413, messages=[{}] * 300_000)
    for name, content in {
        "commas": b"[" + b"1," * 10**7 + b"1]",
        "colons": b"{" + b'"1":1,' * 10**6 + b'"1":1}',
    }.items():
        response = server.http.post("/v1/completions", content=b'{"prompt": %s}' % content)
        assert response.status_code == 413 and name in response.text


def test_a_template_that_never_ends_is_stopped(files, tmp_path):
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{{ 'x' * 9999 }}{% endfor %}{% endfor %}"
    invoke("edit", files / "small.gguf", tmp_path / "endless.gguf", "--set", f"tokenizer.chat_template={endless}")
    with running(tmp_path / "endless.gguf") as started:
        assert "template" in started.refusal("/v1/chat/completions", messages=HELLO)


def test_an_unknown_pre_tokenizer_is_refused_by_name(files, tmp_path, monkeypatch):
    invoke("edit", files / "small.gguf", tmp_path / "odd.gguf", "--set", "tokenizer.ggml.pre=wizardry")
    add_model(tmp_path, "odd:latest", tmp_path / "odd.gguf")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    with running() as started:
        for path in CHATS + RAW:
            assert "wizardry" in started.refusal(path, **body(path, "Hi", model="odd"))
        assert started.post("/api/show", model="odd")["capabilities"] == [] == started.loaded()


def test_tokens_and_bos(files, tmp_path, llm):
    (marker,), letter = llm.tokenize("<|endoftext|>", controls=True), llm.tokenize("a")[0]
    changes = "--set", "tokenizer.ggml.add_bos_token=true", "--set", f"tokenizer.ggml.bos_token_id={marker}"
    invoke("edit", files / "small.gguf", tmp_path / "opened.gguf", *changes)
    with running(tmp_path / "opened.gguf") as started:
        assert started.http.get("/tokenizer_info").json()["bos_token"] == "<|endoftext|>"
        assert started.post("/tokenize", content="a")["tokens"] == [letter]
        for text in ("a", "<|endoftext|>a"):
            assert started.post("/tokenize", prompt=text, add_special_tokens=True)["tokens"] == [marker, letter]
            assert started.post("/v1/completions", prompt=text, max_tokens=0)["usage"]["prompt_tokens"] == 2
        assert started.post("/tokenize", content="<|endoftext|>", parse_special=False)["count"] == 13
        assert started.post("/detokenize", tokens=[marker, letter])["content"] == "<|endoftext|>a"
        assert started.post("/detokenize", tokens=llm.tokenize("é")[:1])["content"] == "\ufffd"
        assert "vocabulary" in started.refusal("/detokenize", tokens=[10**30])
        scored = started.post("/v1/completions", prompt="xy", max_tokens=0, echo=True, logprobs=0)["choices"][0]
        assert (scored["text"], scored["logprobs"]["text_offset"]) == ("xy", [0, 0, 1])


def test_fast_tokens_share_chunks_but_the_first_and_the_end_do_not_wait(server, llm, gate, monkeypatch):
    monkeypatch.setattr(answers, "STREAM_PACE", 1e6)
    request = body("/v1/completions", "Hi", 20, stream=True, speculate=False)
    with server.http.stream("POST", "/v1/completions", json=request) as response:
        chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        gate.permits.release()
        first = next(chunks)
        gate.open()
        (rest,) = chunks
    assert words([first, rest]) == llm.generate("Hi", 20).text
