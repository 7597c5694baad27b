"""Who may call, the limits, and the process. Nothing here listens off loopback."""

import signal
import socket

import httpx
import pytest
from support.command_line import invoke
from support.server import HELLO, running, spawned, until
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from ferrule import Error
from ferrule.server import process, transport
from ferrule.server.settings import MOST_BODY_BYTES, duration

KEY = "open-sesame"


@pytest.fixture(scope="module")
def locked(files):
    allowed = {"allowed_hosts": ["models.example"], "allowed_origins": ["https://*.friend.example/"]}
    with running(files / "small.gguf", api_key=KEY, **allowed) as started:
        yield started


@pytest.mark.parametrize(
    "name, value, status",
    [
        *(("Host", host, 200) for host in ("LocalHost:1", "[::1]:80", "127.0.0.1", "host.docker.internal:11434")),
        *(("Host", host, 403) for host in ("evil.example", "localhost.evil.example", "127.0.0.1.evil.example:1")),
        *(("Host", host, 403) for host in ("203.0.113.5", "", "[")),
        *(("Origin", origin, 403) for origin in ("https://evil.example", "null", "http://localhost:3000", "")),
        ("Origin", "vscode-webview://abc", 200),
    ],
)
def test_hosts_and_origins(server, name, value, status):
    assert server.http.get("/api/tags", headers={name: value}).status_code == status
    assert server.http.post("/tokenize", json={"model": "small"}, headers={name: value}).status_code == status


def test_its_own_page_and_those_that_are_allowed_may_call(locked):
    assert locked.http.get("/health", headers={"Origin": locked.url}).status_code == 200
    assert locked.http.get("/health", headers={"Host": "models.example:80"}).status_code == 200
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    friend = locked.http.options("/api/chat", headers=asking | {"Origin": "https://a.friend.example"})
    assert friend.headers["Access-Control-Allow-Origin"] == "https://a.friend.example"
    stranger = locked.http.options("/api/chat", headers=asking | {"Origin": "https://friend.example.evil.example"})
    assert stranger.status_code == 403 and "Access-Control-Allow-Origin" not in stranger.headers


def test_every_route_but_the_page_and_health_needs_the_key(locked):
    paths = locked.http.get("/openapi.json", headers={"x-api-key": KEY}).json()["paths"]
    assert len(paths) > 25
    for path, methods in paths.items():
        for method in methods:
            for headers in ({}, {"Authorization": f"Bearer {KEY}x"}):
                assert locked.http.request(method, path, headers=headers).status_code == (
                    200 if path == "/health" else 401
                )
    for path in ("/", "/chat.js"):
        assert "default-src 'none'" in locked.http.get(path).headers["Content-Security-Policy"]
    assert locked.openai.models.list().data and locked.anthropic.models.list().data and locked.ollama.list().models


@pytest.mark.parametrize("headers, status", [({}, 401), ({"x-api-key": KEY, "Origin": "https://evil.example"}, 403)])
def test_a_websocket_is_guarded_too(locked, headers, status):
    with pytest.raises(InvalidStatus, match=str(status)):
        connect(locked.url.replace("http", "ws") + "/v1/codecs/encode", additional_headers=headers, proxy=None)


def test_a_name_in_a_request_is_never_a_path(server, files, monkeypatch):
    monkeypatch.chdir(files)
    for name in (str(files / "wide.gguf"), "wide.gguf", "./wide.gguf", f"../{files.name}/wide.gguf", ".", "a\0b"):
        for path, field in (("/api/generate", "model"), ("/api/show", "name"), ("/v1/embeddings", "model")):
            server.refusal(path, 404, **{field: name}, **({"input": "a"} if "v1" in path else {}))
        server.refusal("/api/create", 404, model="x", **{"from": name})
        server.refusal("/api/copy", 404, source=name, destination="x")
        assert server.http.request("DELETE", "/api/delete", json={"model": name}).status_code == 404
    server.refusal("/api/pull", 404, model=str(files / "wide.gguf"))
    assert "not a valid" in server.refusal("/api/copy", source="small", destination="../x")
    assert (files / "wide.gguf").exists()


@pytest.mark.parametrize("stated", [True, False], ids=["with a length", "chunked"])
def test_too_large_a_body(server, stated):
    content = b" " * (MOST_BODY_BYTES + 1)
    response = server.http.post("/v1/messages", content=content if stated else iter([content]))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


def test_a_body_that_stops_coming(server, monkeypatch):
    monkeypatch.setattr(transport, "SILENT_SECONDS", 0.01)
    with socket.create_connection(("127.0.0.1", server.server.port)) as connection:
        connection.sendall(b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert b" 408 " in connection.recv(99)


def test_a_full_queue(files, gate):
    with running(files / "small.gguf", max_queue=2, parallel=1) as server:
        with (
            server.begin("/v1/completions", prompt="a") as first,
            server.begin("/v1/completions", prompt="b") as second,
        ):
            until(lambda: server.metric("requests_under_way") == 2)
            refused = server.http.post("/v1/completions", json={"prompt": "c"})
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert server.http.get("/health").status_code == 200
            gate.open()
            assert all(b" 200 " in each.makefile("rb").read()[:20] for each in (first, second))
        until(lambda: server.metric("requests_under_way") == 0)
        assert server.metric("requests_total", status="429") == 1
        assert server.metric("tokens_total", kind="prompt") == 2


def test_a_silent_stream_is_kept_open(server, gate, monkeypatch):
    monkeypatch.setattr(transport, "_PING_SECONDS", 0.01)
    with server.http.stream("POST", "/v1/responses", json={"model": "small", "input": "a", "stream": True}) as response:
        assert ": ping" in response.iter_lines()


def test_mistakes_on_the_command_line(files, server, monkeypatch):
    monkeypatch.delenv("FERRULE_API_KEY", raising=False)
    monkeypatch.setattr(process, "serve", process.Server)
    for arguments, message in (
        (["--port", server.server.port], "is taken"),
        (["--host", "0.0.0.0"], "a key is required"),
        (["--api-key", " "], "is empty"),
        (["--keep-alive", "soon"], "not a duration"),
        (["--alias", "x"], "first MODEL"),
        (["--draft", "x"], "first MODEL"),
        (["--lora", "x"], "first MODEL"),
        (["--cache-type", "q4_0"], "Unknown cache type"),
        (["--device", "gpu"], "Unknown device"),
        (["--allow-origin", "localhost:3000"], "scheme"),
    ):
        with pytest.raises(Error, match=message):
            invoke("serve", "--port", 0, *arguments)


def test_durations():
    given = 90, "90", "1m30s", "1.5M", "90000ms", "0", -1, "-1m", 1e300
    assert list(map(duration, given)) == [90] * 5 + [0] + [float("inf")] * 3


def test_sigterm_drains(files):
    request = {"messages": HELLO, "temperature": 0, "max_tokens": 1500, "ignore_eos": True, "stream": True}
    others = "--draft", files / "small.gguf", "--cache-type=q8_0"
    with spawned(files / "small.gguf", "--context=2048", "--alias=gpt-4", *others) as (child, url):
        with httpx.stream("POST", f"{url}/v1/chat/completions", json=request | {"model": "gpt-4"}, timeout=60) as reply:
            child.send_signal(signal.SIGTERM)
            assert reply.read().endswith(b'"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
        assert child.wait(60) == 0


def test_draining_has_a_limit_and_ends_quietly(files, gate, monkeypatch, caplog):
    monkeypatch.setattr(process, "DRAIN_SECONDS", 0)
    with running(files / "small.gguf") as server, server.begin("/v1/completions", prompt="a") as connection:
        until(lambda: gate.arrivals)
        server.server.should_exit = True
        assert connection.recv(99) == b""
    assert not any(record.exc_info for record in caplog.records)
