"""Codecs over HTTP and WebSockets give the bits that they give in process."""

import base64
import io
import json

import numpy as np
import pytest
import soundfile
from support.codecs import mimi, voice
from support.server import running, until
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import ferrule
from ferrule.server.codecs import clips

AUDIO = voice(0.7, 16000)


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    mimi(folder := tmp_path_factory.mktemp("mimi"))
    with ferrule.Codec(f"{folder}:F32", threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(codec):
    with running(codec.path) as started:
        yield started


def test_a_codec_is_listed_as_one(server):
    assert server.http.get("/api/tags").json()["models"][0]["use"] == "codec"


def as_file(audio):
    soundfile.write(file := io.BytesIO(), audio, 16000, "FLOAT", format="WAV")
    return base64.b64encode(file.getvalue()).decode()


def stream(server, path):
    return connect(f"{server.url.replace('http', 'ws')}/v1/codecs/{path}", proxy=None)


def relayed(socket, messages):
    replies = []
    for message in (*messages, "flush"):
        socket.send(message)
        replies.append(socket.recv())
    return b"".join(replies)


def test_what_encoding_gives_can_be_posted_to_decode(server, codec):
    expected, answer = (
        codec.encode(AUDIO, 16000, 3),
        server.post("/v1/codecs/encode", audio=as_file(AUDIO), codebooks=3),
    )
    assert np.array_equal(answer["codes"], expected.array)
    raw = server.http.post("/v1/codecs/decode", json=answer | {"format": "f32"})
    assert np.array_equal(np.frombuffer(raw.content, "<f4"), codec.decode(expected))
    audio, rate = soundfile.read(io.BytesIO(server.http.post("/v1/codecs/decode", json=answer).content))
    assert (rate, len(audio)) == (24000, len(AUDIO) * 3 // 2)
    latents = server.post("/v1/codecs/encode", audio=as_file(AUDIO), latents=True)
    raw = server.http.post("/v1/codecs/decode", json=latents | {"format": "f32"})
    assert np.array_equal(np.frombuffer(raw.content, "<f4"), codec.decode_latents(codec.encode_latents(AUDIO, 16000)))


def test_streams(server, codec):
    expected = codec.encode(AUDIO, 16000, 3).array
    with stream(server, "encode?sample_rate=16000&codebooks=3") as socket:
        assert json.loads(socket.recv()) == {"sample_rate": 24000, "channels": 1, "hop": codec.hop, "width": 3}
        frames = relayed(socket, [b"", *(part.tobytes() for part in np.array_split(AUDIO, 7))])
    assert np.array_equal(np.frombuffer(frames, "<i4").reshape(-1, 3).T, expected)
    with stream(server, "decode?codebooks=3") as socket:
        socket.recv()
        audio = relayed(socket, [frames[:12], frames[12:]])
    assert np.array_equal(np.frombuffer(audio, "<f4"), codec.decode(expected))


def test_mistakes_are_named(server, monkeypatch):
    assert "base64" in server.refusal("/v1/codecs/encode", audio="!")
    assert server.refusal("/v1/codecs/encode", audio="AAAA").startswith("The audio cannot be read")
    assert "A code" in server.refusal("/v1/codecs/decode", codes=[[10**6]])
    assert "equally long" in server.refusal("/v1/codecs/decode", codes=[[1], []])
    assert "audio codec" in server.refusal("/v1/completions", prompt="a")
    for query, status in (("model=absent", 404), ("codebooks=99", 400), ("wizardry=1", 400)):
        with pytest.raises(InvalidStatus, match=str(status)):
            stream(server, f"decode?{query}")
    for message, reason in ((b"abc", "multiple of 4"), ("hello", "binary")):
        with stream(server, "encode") as socket:
            socket.recv()
            socket.send(message)
            assert reason in json.loads(socket.recv())["error"]["message"]
    with stream(server, "encode"):
        pass
    until(lambda: server.metric("requests_under_way") == 0)
    monkeypatch.setattr(clips, "MOST_AUDIO_SAMPLES", 1000)
    assert "limit" in server.refusal("/v1/codecs/encode", audio=as_file(AUDIO))
    assert "limit" in server.refusal("/v1/codecs/decode", codes=[[1]])
