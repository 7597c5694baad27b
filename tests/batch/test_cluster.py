"""Jobs and the server on a real Ray cluster."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
import soundfile
from numpy.testing import assert_array_equal
from support.batch import chat, chats, lasting, lines_in, outcomes, read_rows
from support.codecs import voice
from support.command_line import PROGRAM, invoke, spawn
from support.ray_cluster import two_nodes
from support.server import HELLO, running, until

import ferrule
from ferrule.batch.job import Job
from ferrule.server.settings import Settings

pytest.importorskip("ray")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_a_cluster_is_divided_among_engines():
    from ferrule.cluster.crew import crew_for

    nodes = [{"memory": 1}, {"CPU": 8, "GPU": 2}, {"CPU": 17, "GPU": 1}]
    assert crew_for(nodes, Settings(), None) == (3, 8, 0)
    assert crew_for(nodes, Settings(threads=4), None) == (6, 4, 0)
    assert crew_for(nodes, Settings(threads=4), 2) == (2, 4, 0)
    assert crew_for(nodes, Settings(device="cuda"), None) == (3, 1, 1)
    with pytest.raises(ferrule.Error, match="room for 0 workers with 32 CPUs"):
        crew_for(nodes, Settings(threads=32), None)


def test_mistakes_are_told_before_ray_starts(batch, small_model):
    for address, cause in [(f"127.0.0.1:{free_port()}", "No Ray cluster answers"), ("ray://x:1", "HOST:PORT")]:
        with pytest.raises(ferrule.Error, match=cause):
            batch(chats(1), "--ray", address)
    with pytest.raises(ferrule.Error, match="a key is required"):
        invoke("serve", small_model, "--ray=auto", "--host=0.0.0.0")


def test_a_worker_that_lacks_the_same_files_stops_the_job(small_model, codec_file, tmp_path):
    from ferrule.cluster.crew import Crew
    from ferrule.cluster.data import _Engine

    for model, is_audio, cause in [(small_model, False, "differs from the model"), (codec_file, True, "nodes share")]:
        engine = _Engine(Job(Settings([str(model)]), tmp_path, tmp_path, is_audio), "another digest", Crew(1, 1, 0))
        assert cause in engine(None).to_pylist()[0]["json"].decode()


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as started:
        yield started


def test_replicas_are_one_server(cluster, small_model):
    with running(small_model) as alone:
        first = alone.post("/v1/responses", input="Hi", **(brief := {"temperature": 0, "max_output_tokens": 5}))
        second = alone.post("/v1/responses", input="More", previous_response_id=first["id"], **brief)
        reply = alone.post("/v1/chat/completions", messages=HELLO, seed=1, max_tokens=9)["choices"][0]["message"]
    command = [
        *PROGRAM,
        "serve",
        small_model.name,
        "--ray",
        cluster.address,
        f"--port={free_port()}",
        "--api-key=secret",
    ]
    options = {"env": cluster.environment, "cwd": small_model.parent}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            url = next(line.split()[-1] for line in process.stderr if line.startswith("Serving on"))
            http = httpx.Client(base_url=url, headers={"x-api-key": "secret"}, timeout=60, trust_env=False)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0)
            key = client.responses.create(model="", input="Hi", **brief).id

            def next_turn(_):
                return http.post("/v1/responses", json={"input": "More", "previous_response_id": key} | brief).json()

            def replica():
                return next(
                    line for line in http.get("/metrics").text.splitlines() if "ferrule_model_loads_created{" in line
                )

            with ThreadPoolExecutor(8) as pool:
                turns = list(pool.map(next_turn, range(24)))
            assert [lasting(turn["output"]) for turn in turns] == 24 * [lasting(second["output"])]
            assert len({replica() for _ in range(30)}) == 2
            client.responses.delete(key)
            assert next_turn(0)["error"]["code"] == "previous_response_not_found"
            chunks = client.chat.completions.create(model="", messages=HELLO, seed=1, max_tokens=9, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply["content"]
            assert [each.id for each in client.models.list()] == [small_model.stem]
            for headers, status in [({"x-api-key": "x"}, 401), ({"Host": "a.test"}, 403), ({"Origin": "null"}, 403)]:
                assert http.get("/v1/models", headers=headers).status_code == status
            assert "one replica" in http.post("/api/copy", json={"source": small_model.stem, "destination": "b"}).text
            assert "not served here" in http.post("/api/show", json={"model": "another"}).text
            assert "already running" in spawn(*command[3:], **options).stderr
            long = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "stream": True}
            with http.stream("POST", "/v1/completions", json=long) as under_way:
                process.terminate()
                assert under_way.read().endswith(b"[DONE]\n\n")
            assert process.wait(120) == 0
        finally:
            process.terminate()
    with pytest.raises(httpx.TransportError):
        http.get("/health")


def test_recordings_get_the_same_codes(cluster, codec_file, tmp_path):
    (tmp_path / "sounds").mkdir()
    for number in range(1, 5):
        soundfile.write(tmp_path / "sounds" / f"{number}.wav", voice(number / 4, 16000), 16000)
    invoke("batch", codec_file, tmp_path / "sounds", tmp_path / "here", "--threads=1")
    done = spawn(
        "batch", codec_file, "sounds", "there", "--ray", cluster.address, env=cluster.environment, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert read_rows(tmp_path / "there" / "results.jsonl") == read_rows(tmp_path / "here" / "results.jsonl")
    for number in range(1, 5):
        assert_array_equal(*(ferrule.Codes.load(tmp_path / each / f"{number}.npz").array for each in ("here", "there")))


def test_a_job_outlives_a_worker_and_a_node(cluster, batch, small_model, tmp_path):
    rows = [b"broken", chat("hot", temperature=-1), *chats(160, max_tokens=100, ignore_eos=True)]
    expected, output = batch(rows, output="here.jsonl"), tmp_path / "there.jsonl"

    def engines():
        found = (each.as_dict(["pid", "cmdline"]) for each in psutil.Process(cluster.process.pid).children(True))
        return [each["pid"] for each in found if "(_Engine)" in "".join(each["cmdline"] or ())]

    command = [*PROGRAM, "batch", small_model, tmp_path / "in.jsonl", output, "--ray", cluster.address, "--parallel=2"]
    with subprocess.Popen(command, env=cluster.environment) as process:
        try:
            until(lambda: lines_in(output) > 20 and len(engines()) == 2)
            psutil.Process(engines()[0]).kill()
            until(lambda: lines_in(output) > 70)
            assert lines_in(output) < len(rows)
            cluster.tell("kill the second node")
            assert process.wait(120) == 0
        finally:
            process.kill()
    cluster.tell("start it again")
    assert outcomes(output) == lasting(expected)
