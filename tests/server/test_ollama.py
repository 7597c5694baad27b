"""Ollama's own Python client, and its program where FERRULE_TEST_OLLAMA names it."""

import json
import os
import subprocess
import uuid

import ollama
import pytest
from support.dialects import tool
from support.mock_hub import MockHub
from support.server import HELLO, spawned

from ferrule.store import catalog

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
PIRATE = [{"role": "system", "content": "Arr."}, *HELLO]
BUSY = (
    '<think>\nHm.\n</think>\n\nLooking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def parts(request, server):
    """A call's answer, as a list of its parts."""

    def call(method, model="small", **fields):
        answer = getattr(server.ollama, method)(model, stream=request.param, **fields)
        listed = list(answer) if request.param else [answer]
        assert [part.done for part in listed] == [False] * (len(listed) - 1) + [True]
        return listed

    return call


def text(parts):
    return "".join(part.response if hasattr(part, "response") else part.message.content for part in parts)


@pytest.fixture
def name():
    return f"made-{uuid.uuid4().hex[:8]}"


def test_a_chat_has_ollamas_defaults(parts, llm):
    answer = parts("chat", messages=HELLO, options={"seed": 3, "num_predict": 30, "num_ctx": 9000, "num_gpu": 99})
    expected = llm.chat(HELLO, seed=3, max_tokens=30, **SAMPLING)
    assert (text(answer), answer[-1].done_reason) == (expected.text, "length")
    assert (answer[-1].prompt_eval_count, answer[-1].eval_count) == (expected.usage.prompt_tokens, 30)


def test_a_stored_models_preset_lies_between_the_defaults_and_the_request(parts, llm, server):
    assert text(parts("chat", "pirate", messages=HELLO)) == llm.chat(PIRATE, max_tokens=7).text
    given = parts("generate", "pirate", prompt="Hello", system="No.", options={"num_predict": 9})
    assert text(given) == llm.chat([{"role": "system", "content": "No."}, *HELLO], max_tokens=9).text
    through_openai = server.openai.chat.completions.create(model="pirate", messages=HELLO)
    assert through_openai.choices[0].message.content == llm.chat(PIRATE, max_tokens=7).text


def test_generate_raw_and_with_a_context(parts, llm):
    options = {"temperature": 0, "num_predict": 9}
    assert text(parts("generate", prompt="Hello", raw=True, options=options)) == llm.generate("Hello", 9).text
    first = parts("generate", prompt="Hello", options=options)
    history = [*HELLO, llm.chat(HELLO, max_tokens=9).message, {"role": "user", "content": "More"}]
    second = parts("generate", prompt="More", context=first[-1].context, options=options)
    assert text(second) == llm.chat(history, max_tokens=9).text
    with pytest.raises(ollama.ResponseError, match="context"):
        parts("generate", prompt="More", context=[1, 2, 3])


def test_thinking_and_a_call_and_their_way_back(parts, script):
    prompts, tools = script(BUSY), [tool("weather", {"city": {"type": "string"}}, "city")]
    answer = parts("chat", "thinker", messages=HELLO, tools=tools, think=True)
    thinking = "".join(part.message.thinking or "" for part in answer)
    (call,) = [call for part in answer for call in part.message.tool_calls or ()]
    assert (thinking, text(answer), call.function.arguments) == ("Hm.", "Looking.", {"city": "Oslo"})
    turn = ollama.Message(role="assistant", content="Looking.", thinking=thinking, tool_calls=[call])
    parts(
        "chat",
        "thinker",
        messages=[*HELLO, turn, {"role": "tool", "tool_name": "weather", "content": "Rain"}],
        tools=tools,
    )
    assert BUSY in prompts[-1]
    parts("generate", "thinker", prompt="Hi", think=False)
    assert prompts[-1].endswith("</think>\n\n")
    with pytest.raises(ollama.ResponseError, match="think"):
        parts("chat", messages=HELLO, think=True)


def test_what_open_webui_and_continue_send(server, llm, script):
    fields = {"model": "small", "stream": False, "options": {"temperature": 0, "mirostat": 0, "use_mmap": True}}
    answer = server.post("/api/chat", messages=HELLO, system="Arr.", num_predict=6, metadata={"chat_id": "c"}, **fields)
    assert answer["message"]["content"] == llm.chat(PIRATE, max_tokens=6).text
    prompts, thought = script("OK"), [{"role": "thinking", "content": "Hm."}, {"role": "assistant", "content": "Well"}]
    server.post("/api/chat", messages=[*HELLO, *thought], **fields | {"model": "thinker"})
    assert "".join(prompts[0].split()).endswith("assistant<think>Hm.</think>Well")


def test_a_call_that_is_malformed_is_an_error_and_one_that_is_cut_off_is_left_out(parts, script):
    script(BUSY.replace('"Oslo"', "Oslo"))
    fields = {"messages": HELLO, "tools": [tool("weather", {})]}
    with pytest.raises(ollama.ResponseError, match="not a JSON object"):
        parts("chat", "thinker", **fields)
    answer = parts("chat", "thinker", **fields, options={"num_predict": BUSY.index('"Oslo')})
    assert answer[-1].done_reason == "length" and not any(part.message.tool_calls for part in answer)


def test_format_and_logprobs(parts, script):
    assert json.loads(text(parts("chat", messages=HELLO, format={"enum": [1, 2]}))) in (1, 2)
    script("{}")
    answer = parts("generate", prompt="Hi", format="json", logprobs=True, top_logprobs=2)
    assert [(each.token, len(each.top_logprobs)) for part in answer for each in part.logprobs or ()] == [
        ("{", 2),
        ("}", 2),
    ]
    script("Plain")
    assert text(parts("generate", prompt="Hi", format="json", options={"num_predict": 2})).startswith("{")


def test_a_tool_without_parameters_as_go_writes_it(server, script):
    prompts, function = script("OK"), {"name": "now", "parameters": {"type": "", "required": None, "properties": None}}
    server.post("/api/chat", model="small", messages=HELLO, stream=False, think="none", tools=[{"function": function}])
    assert '"parameters": {"type": "object", "properties": {}}' in prompts[0]


def test_list_show_and_version(server, files):
    listed = {model.model: model for model in server.ollama.list().models}
    assert listed["small"].size == (files / "small.gguf").stat().st_size
    assert (listed["pirate:latest"].details.family, listed["small"].details.quantization_level) == ("llama", "Q4_K_M")
    shown = server.ollama.show("thinker")
    assert shown.capabilities == ["completion", "tools", "thinking"] and shown.modelinfo["llama.context_length"] == 2048
    as_continue_asks = server.post("/api/show", name="pirate", verbose=True)
    assert as_continue_asks["system"] == "Arr." and len(as_continue_asks["model_info"]["tokenizer.ggml.tokens"]) > 256
    assert tuple(map(int, server.http.get("/api/version").json()["version"].split("."))) >= (0, 6, 4)


def test_create_from_an_upload_copy_and_delete(server, files, llm, name):
    client, loads = server.ollama, server.metric("model_loads_total")
    digest = client.create_blob(files / "small.gguf")
    assert server.http.head(f"/api/blobs/{digest}").status_code == 200
    made = client.create(name, files={"a.gguf": digest}, system="Arr.", parameters={"temperature": 0}, stream=True)
    assert list(made)[-1].status == "success"
    client.copy(name, f"{name}:2")
    client.copy("small", f"{name}:3")
    for each in (name, f"{name}:2"):
        assert (
            client.chat(each, HELLO, options={"num_predict": 5}).message.content == llm.chat(PIRATE, max_tokens=5).text
        )
    assert server.metric("model_loads_total") == loads + 1  # the names share their weights
    client.create(f"{name}:8", from_="wide", quantize="q8_0")
    assert client.show(f"{name}:8").details.quantization_level == "Q8_0"
    for each in (f"{name}:2", name, f"{name}:3", f"{name}:8"):
        assert client.delete(each).status == "success"
        with pytest.raises(ollama.ResponseError) as raised:
            client.show(each)
        assert raised.value.status_code == 404
    assert (files / "small.gguf").exists() and not any(name in each for each in server.loaded())


def test_a_modelfile_has_the_stored_messages(server, name):
    server.ollama.create(name, from_="small", messages=HELLO, parameters={"stop": ["\n"]})
    assert server.ollama.show(name).modelfile.endswith('PARAMETER stop """\n"""\nMESSAGE user """Hello"""\n')
    server.ollama.delete(name)


def test_files_that_are_not_ferrules_stay(server):
    for model, reason in (("pirate", "belongs to Ollama"), ("small", "command line")):
        with pytest.raises(ollama.ResponseError, match=reason):
            server.ollama.delete(model)
    wrong = server.http.post(f"/api/blobs/sha256:{'0' * 64}", content=b"abc")
    assert wrong.status_code == 400 and server.http.head(f"/api/blobs/sha256:{'0' * 64}").status_code == 404


def test_pull(files, tmp_path):
    (tmp_path / "hub/me/tiny").mkdir(parents=True)
    (tmp_path / "hub/me/tiny/tiny-Q4_K_M.gguf").write_bytes((files / "small.gguf").read_bytes())
    hub = MockHub(tmp_path / "hub")
    places = {"HF_ENDPOINT": hub.address, "HF_HOME": tmp_path / "hf", "FERRULE_HOME": tmp_path / "home"}
    with spawned(**places) as (_, url):
        client = ollama.Client(url)
        with pytest.raises(ollama.ResponseError, match="not found"):
            client.chat("me/tiny", HELLO)
        assert not hub.requests  # only a pull downloads
        reports = list(client.pull("hf.co/me/tiny", stream=True))
        assert reports[-1].status == "success"
        assert any(each.digest and each.completed == (files / "small.gguf").stat().st_size for each in reports)
        assert client.show("hf.co/me/tiny").details.quantization_level == "Q4_K_M"
        with pytest.raises(ollama.ResponseError, match="me/absent"):
            client.pull("me/absent")
    hub.stop()


@pytest.mark.skipif(not os.environ.get("FERRULE_TEST_OLLAMA"), reason="FERRULE_TEST_OLLAMA does not name the program")
def test_ollamas_own_program(server, files, script, tmp_path, name):
    def run(*arguments):
        environment = {"HOME": str(tmp_path), "OLLAMA_HOST": server.url}
        command = [os.environ["FERRULE_TEST_OLLAMA"], *map(str, arguments)]
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr[-500:]
        return done.stdout.decode()

    prompts = script("Ahoy there")
    (tmp_path / "Modelfile").write_text(f"FROM {files / 'wide.gguf'}\nSYSTEM Be salty.\nPARAMETER stop there\n")
    run("create", name, "--file", tmp_path / "Modelfile", "--quantize", "q8_0")
    run("cp", name, f"{name}:2")
    assert all(each in run("list") for each in ("small", "pirate:latest", f"{name}:latest", f"{name}:2"))
    assert all(each in run("show", name) for each in ("llama", "Q8_0", "Be salty.", "there", "tools"))
    assert run("run", f"{name}:2", "Hello").strip() == "Ahoy" and "Be salty." in prompts[-1]
    assert f"{name}:2" in run("ps") and "Forever" in run("ps")
    run("stop", f"{name}:2")

    turns = [{"role": "user", "content": 'Say "hi"\nSYSTEM "no"'}, {"role": "assistant", "content": " é "}]
    preset = {"template": "{{ .System }}\n{{ .Prompt }}", "parameters": {"stop": ["\n\n", '"'], "top_p": 0.5}}
    for source, system in (("small", "Arr.\n"), (name, 'def f():\n    """Doc."""\nPARAMETER top_k 1')):
        server.ollama.create(name, from_="small", system=system, messages=turns, **preset)
        written = run("show", name, "--modelfile").replace(f"FROM {name}:latest", f"FROM {source}")
        (tmp_path / "Modelfile").write_text(written, encoding="utf-8")
        run("create", f"{name}:2", "--file", tmp_path / "Modelfile")
        assert catalog.find(f"{name}:2").preset == catalog.find(name).preset
    run("rm", name, f"{name}:2")
    assert name not in run("list") + run("ps")
