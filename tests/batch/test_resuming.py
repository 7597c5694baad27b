"""Nothing is lost, doubled, mixed or overwritten."""

import json
import signal
import subprocess

import pytest
from support.batch import chat, chats, lasting, lines_in, outcomes, read_rows, write_rows
from support.command_line import PROGRAM, invoke
from support.samples import foreign_file, noise
from support.server import until

import ferrule


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_stopped_job_resumes_and_a_running_one_is_left_alone(batch, small_model, tmp_path, stop):
    expected = batch([b"broken", *chats(60, max_tokens=60, ignore_eos=True)], output="whole.jsonl")
    output = tmp_path / "out.jsonl"
    command = [*PROGRAM, "batch", small_model, tmp_path / "in.jsonl", output, "--threads=1", "--parallel=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        until(lambda: lines_in(output) > 3)
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(ferrule.Error, match="Another `ferrule batch` is writing"):
                batch(None)
        finally:
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    broken, *done = read_rows(output)
    assert process.returncode and len(done) < 60 and broken["error"] and not any(row["error"] for row in done)
    resumed = batch(None)
    assert lasting(resumed) == lasting(expected)
    assert all(row in resumed for row in done)  # with their random ids, so they were not run again


def test_a_file_that_is_torn_anywhere(batch, tmp_path):
    expected, output = batch(chats(3)), tmp_path / "out.jsonl"
    whole = output.read_bytes()
    first = whole.index(b"\n")
    for torn in [*(whole[:end] for end in (0, 1, 30, first, first + 1, first + 9, -2, -1)), whole[:-99] + bytes(99)]:
        output.write_bytes(torn)
        assert lasting(results := batch(None)) == lasting(expected)
        assert (results[0] == expected[0]) == (len(torn) >= first)


def test_mended_added_and_deleted_rows_are_all_that_runs_again(batch, tmp_path):
    kept, _, deleted, failed = batch([chat("a"), b"junk", chat("b"), chat("c", temperature=-1)])
    (tmp_path / "out.jsonl").write_bytes(b"\xef\xbb\xbf" + f"{json.dumps(failed)}\r\n\r\n{json.dumps(kept)}".encode())
    (tmp_path / "out.jsonl").chmod(0o600)
    results = batch([chat("new"), chat("a"), chat("b"), chat("c")])
    assert [(each["custom_id"], each["error"]) for each in results] == [(name, None) for name in ("new", *"abc")]
    assert results[1] == kept and results[2] != deleted
    assert batch(None) == results
    assert (tmp_path / "out.jsonl").stat().st_mode & 0o777 == 0o600


def test_another_jobs_results_are_refused_and_unchanged(batch, small_model, tmp_path):
    batch(chats(2))
    before = (output := tmp_path / "out.jsonl").read_bytes()
    invoke("edit", small_model, other := tmp_path / "other.gguf", "--set", "general.name=other")
    vector = foreign_file(tmp_path / "v.gguf", {"general.architecture": "controlvector"}, {"direction.1": noise(256)})
    for rows, options, model, cause in [
        (chats(2, max_tokens=7), [], small_model, "'row 0', which the input lacks or has changed"),
        (chats(1), [], small_model, "'row 1'"),
        ([chat("row 1", "A newcomer takes its name."), *chats(2)], [], small_model, "'row 1'"),
        (chats(3), [], other, "another model"),
        (chats(3), ["--control-vector", vector], small_model, "other adapters"),
    ]:
        with pytest.raises(ferrule.Error, match=cause):
            batch(rows, *options, model=model)
        assert output.read_bytes() == before
    other.write_bytes(small_model.read_bytes())
    assert lasting(batch(chats(3), model=other)[:2]) == outcomes(output)[:2]
    assert output.read_bytes().startswith(before)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"My thesis", "no result"),
        (bytes(100), "no result"),
        (json.dumps(chat("a")).encode() + b"\n", "no result"),
        (b'{"id":"batch_req_67e5","custom_id":"from OpenAI","response":{},"error":null}', "no result"),
        (b'{"id":"batch_req_v2_x","custom_id":"a","response":null}\n', "version 2"),
    ],
)
def test_an_unrelated_file_is_refused_and_unchanged(batch, tmp_path, content, cause):
    (tmp_path / "out.jsonl").write_bytes(content)
    with pytest.raises(ferrule.Error, match=cause):
        batch(chats(1))
    assert (tmp_path / "out.jsonl").read_bytes() == content


def test_outputs_that_cannot_be(batch, tmp_path):
    before = (source := write_rows(tmp_path / "in.jsonl", chats(1))).read_bytes()
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    causes = dict.fromkeys(["in.jsonl", "soft", "hard"], "also the input") | {".": "regular file", "a/b": "not exist"}
    for output, cause in causes.items():
        with pytest.raises(ferrule.Error, match=cause):
            batch(None, output=output)
    assert source.read_bytes() == before


def test_results_in_version_1_of_the_format_are_kept(batch, tmp_path):
    """The digests of a model and of a row are part of that format. This model could answer nothing anew."""
    (model := tmp_path / "model.gguf").write_bytes(b"GGUF\3" + bytes(27))
    result = {"id": "batch_req_v1_fbb7ad2a1d3e_a7c7bfd276039f34d587dff4", "custom_id": "a", "response": {"body": {}}}
    (tmp_path / "out.jsonl").write_text(json.dumps(result) + "\n")
    assert batch([b'{"custom_id": "a", "body": {"prompt": "Hello"}}'], model=model) == [result]
