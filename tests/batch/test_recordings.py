"""A folder of audio."""

import pytest
import soundfile
from numpy.testing import assert_array_equal
from support.batch import chats, read_rows, write_rows
from support.codecs import voice
from support.command_line import invoke

import ferrule
from ferrule.batch import recordings

SOUNDS = {
    "a.WAV": (0.5, 24000, 1),
    "deep/é b.flac": (0.9, 44100, 2),
    "long.wav": (3, 16000, 1),
    "z.ogg": (0.2, 8000, 1),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in" / "deep").mkdir(parents=True)
    for name, (seconds, rate, channels) in SOUNDS.items():
        soundfile.write(tmp_path / "in" / name, voice(seconds, rate, channels), rate)
    return tmp_path / "in"


def test_each_file_gets_its_own_codes_or_its_own_error(codec_file, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "_SHORT_SAMPLES", 45000)
    for name in ("bad.mp3", "notes.txt", "._a.wav", "a.wav.txt"):
        (folder / name).write_text("not audio")
    (folder / "gone.wav").symlink_to("nowhere")
    soundfile.write(folder / "long.wave", voice(0.1, 8000), 8000, format="WAV")
    soundfile.write(folder / "loud.wav", voice(0.1, 8000) * 1e5, 8000, "FLOAT")
    invoke("batch", codec_file, folder, output := tmp_path / "out", "--codebooks=3", "--threads=1")
    results = {each["custom_id"]: each for each in read_rows(output / "results.jsonl")}
    with ferrule.Codec(codec_file, threads=1) as codec:
        for name, (seconds, *_) in SOUNDS.items():
            body = results.pop(name)["response"]["body"]
            expected = codec.encode(*soundfile.read(folder / name, dtype="float32"), 3)
            assert_array_equal(ferrule.Codes.load(output / body["file"]).array, expected.array)
            assert (body["file"], body["seconds"]) == (f"{name.rpartition('.')[0]}.npz", pytest.approx(seconds))
    causes = {"bad.mp3": "cannot be read", "gone.wav": "broken link", "long.wave": "long.npz", "loud.wav": "full scale"}
    assert results.keys() == causes.keys()
    assert all(causes[name] in result["error"]["message"] for name, result in results.items())


def test_only_what_is_missing_is_encoded_again(codec_file, folder, tmp_path):
    command = "batch", codec_file, folder, (output := tmp_path / "out"), "--threads=1"
    invoke(*command)
    before, kept = read_rows(output / "results.jsonl"), (output / "a.npz").stat().st_ino
    (output / "long.npz").rename(leftover := output / ".0123456789abcdef.partial")
    assert "4 of 4 rows succeeded, 3 of them in an earlier run" in invoke(*command).stdout
    assert read_rows(output / "results.jsonl") == before and (output / "a.npz").stat().st_ino == kept
    assert (output / "long.npz").exists() and not leftover.exists()
    with pytest.raises(ferrule.Error, match="--codebooks"):
        invoke(*command, "--codebooks=2")
    soundfile.write(folder / "a.WAV", voice(0.6, 24000), 24000)
    with pytest.raises(ferrule.Error, match=r"a\.WAV.*changed"):
        invoke(*command)


def test_mistakes(codec_file, small_model, folder, tmp_path):
    requests, new = write_rows(tmp_path / "in.jsonl", chats(1)), tmp_path / "new"
    (tmp_path / "empty").mkdir()
    for arguments, cause in [
        ([codec_file, requests, new], "must be a folder of audio"),
        ([small_model, folder, new], "no codec"),
        ([small_model, requests, new, "--codebooks=2"], "for a codec"),
        ([small_model, requests, new, "--workers=2"], "needs --ray"),
        ([codec_file, tmp_path / "empty", new], "holds no audio"),
        ([codec_file, folder, folder], "also the input"),
        ([codec_file, folder, tmp_path], "holds other files"),
        ([codec_file, folder, requests], "must be a folder"),
        ([codec_file, folder, new, "--codebooks=999"], "codebooks must be"),
    ]:
        with pytest.raises(ferrule.Error, match=cause):
            invoke("batch", *arguments)
