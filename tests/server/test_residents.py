"""Loading and unloading."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.devices import Card, offer
from support.ollama_store import add_model
from support.server import running, until

from ferrule.server import residents

SHORT = {"prompt": "Hello", "max_tokens": 4, "temperature": 0}


@pytest.fixture
def server(files):
    with running() as started:
        yield started


def say(server, model):
    return server.post("/v1/completions", model=model, **SHORT)["choices"][0]["text"]


def test_a_model_loads_once_for_many_and_goes_on_request(server, llm):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(say, [server] * 8, ["pirate"] * 8)) == {llm.generate("Hello", 4).text}
    assert (server.metric("model_loads_total"), server.loaded()) == (1, ["pirate:latest"])
    (listed,) = server.ollama.ps().models
    assert 200 < listed.expires_at.timestamp() - time.time() <= 300
    assert server.ollama.generate("pirate", "", keep_alive=0).done_reason == "unload"
    assert server.loaded() == []
    assert server.ollama.chat("pirate", keep_alive=-1).done_reason == "load"
    assert server.ollama.ps().models[0].expires_at.year == 2200


def test_an_idle_model_goes_and_its_memory_with_it(server):
    say(server, "pirate")
    held = weakref.ref(server.server.service.residents.in_memory[0].loaded._engine._scheduler._program)
    gc.disable()
    try:
        server.ollama.generate("pirate", "Hi", keep_alive="20ms")
        until(lambda: not server.loaded() and not held())
    finally:
        gc.enable()


def test_a_model_in_use_stays_until_its_requests_end(server, gate, llm, monkeypatch):
    monkeypatch.setattr(residents, "free_memory", lambda: 0)
    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(say, server, "pirate")
        until(lambda: gate.arrivals)
        server.ollama.generate("pirate", keep_alive=0)
        second = pool.submit(say, server, "wide")
        until(
            lambda: (
                not any(
                    each.model.name == "pirate:latest" for each in [*server.server.service.residents._open.values()]
                )
            )
        )
        third = pool.submit(say, server, "pirate")  # it waits behind the second, which would otherwise never get in
        until(lambda: len(server.server.service.residents._open) == 2)
        assert server.loaded() == ["pirate:latest"] and gate.arrivals == 1
        gate.open()
        assert first.result() == third.result() == llm.generate("Hello", 4).text and second.result()
    assert (server.loaded(), server.metric("model_loads_total")) == (["pirate:latest"], 3)


def test_models_that_fit_stay_together_up_to_the_limit(files):
    with running(files / "small.gguf", max_loaded=2) as server:
        say(server, "pirate")
        assert server.loaded() == ["pirate:latest", "small"]
        say(server, "wide")
        assert server.loaded() == ["small", "wide:latest"]


def test_an_idle_model_leaves_a_card_that_the_next_does_not_fit(files, monkeypatch):
    (card,) = offer(monkeypatch, Card())
    with running(device="card", context=64) as server:
        say(server, "pirate"), say(server, "wide")
        assert server.loaded() == ["pirate:latest", "wide:latest"]
        server.ollama.generate("wide", keep_alive=0)
        card.room = 100 << 20
        say(server, "wide")
        assert server.loaded() == ["wide:latest"]


def test_a_damaged_model_is_listed_and_refused_and_harms_no_other(server, files, tmp_path, monkeypatch):
    (tmp_path / "cut").write_bytes((files / "small.gguf").read_bytes()[:-100])
    add_model(tmp_path, "cut:latest", tmp_path / "cut")
    add_model(tmp_path, "whole:latest", files / "small.gguf")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    assert "cut:latest" in [model.model for model in server.ollama.list().models]
    for _ in range(2):
        assert "bytes" in server.refusal("/v1/completions", model="cut", **SHORT)
    assert say(server, "whole") and server.loaded() == ["whole:latest"]
