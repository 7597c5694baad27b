"""`ferrule encode` and `ferrule decode`."""

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal
from support.codecs import voice
from support.command_line import invoke, spawn

import ferrule


@pytest.fixture
def mimi(seeded):
    return seeded("mimi").codec


@pytest.mark.parametrize(
    ("name", "subtype"),
    [("a.wav", "PCM_24"), ("a b.WAV", "FLOAT"), ("é.flac", None), ("a.mp3", None), ("a.ogg", None)],
)
def test_any_sound_file_gives_the_codes_of_its_samples(mimi, tmp_path, name, subtype):
    soundfile.write(source := tmp_path / name, voice(11.3, 44100, 2), 44100, subtype)
    invoke("encode", mimi.path, source, tmp_path / "codes.npz", "--codebooks", 4)
    invoke("decode", mimi.path, tmp_path / "codes.npz", tmp_path / "back.wav")
    expected = mimi.encode(soundfile.read(source, dtype="float32")[0], 44100, 4)
    assert_array_equal(ferrule.Codes.load(tmp_path / "codes.npz").array, expected.array)
    audio, rate = soundfile.read(tmp_path / "back.wav")
    assert rate == 24000
    np.testing.assert_allclose(audio, mimi.decode(expected).clip(-1, 1), atol=1e-4)


@pytest.mark.parametrize("flags", [[], ["--latents"]])
def test_bare_arrays_go_both_ways(mimi, tmp_path, flags):
    soundfile.write(tmp_path / "in.wav", audio := voice(1, 24000), 24000, "FLOAT")
    invoke("encode", mimi.path, tmp_path / "in.wav", tmp_path / "bare.npy", *flags)
    invoke("decode", mimi.path, tmp_path / "bare.npy", tmp_path / "back.flac")
    array, expected = np.load(tmp_path / "bare.npy"), mimi.encode(audio, 24000).array
    expected = mimi.encode_latents(audio, 24000) if flags else expected
    assert_array_equal(array, expected, strict=True)
    decoded = mimi.decode_latents(array) if flags else mimi.decode(array)
    np.testing.assert_allclose(soundfile.read(tmp_path / "back.flac")[0], decoded.clip(-1, 1), atol=1e-4)


def test_stereo_with_scales(seeded, tmp_path):
    codec = seeded("encodec_48k").codec
    soundfile.write(tmp_path / "in.wav", audio := voice(2.5, 48000, 2), 48000, "FLOAT")
    invoke("encode", codec.path, tmp_path / "in.wav", tmp_path / "codes.npz")
    invoke("decode", codec.path, tmp_path / "codes.npz", tmp_path / "back.wav")
    expected = codec.decode(codec.encode(audio, 48000)).clip(-1, 1)
    np.testing.assert_allclose(soundfile.read(tmp_path / "back.wav")[0], expected, atol=1e-4)
    with pytest.raises(ferrule.Error, match="scales"):
        invoke("encode", codec.path, tmp_path / "in.wav", tmp_path / "codes.npy")


def test_the_conversion_is_reported(mimi, tmp_path):
    soundfile.write(tmp_path / "in.wav", voice(1, 44100, 2), 44100)
    done = spawn("encode", mimi.path, tmp_path / "in.wav", tmp_path / "codes.npz")
    assert done.returncode == 0 and "mixed down" in done.stderr and "resampled" in done.stderr
    assert "1.00 s in 13 frames" in done.stdout


@pytest.mark.parametrize(
    ("command", "source", "output", "message"),
    [
        ("encode", "text.wav", "old.npz", "cannot be read as audio"),
        ("encode", "absent.wav", "old.npz", "absent.wav"),
        ("encode", "in.wav", "old.wav", ".npz or .npy"),
        ("decode", "in.wav", "old.wav", "no file of codes"),
        ("decode", "large.npy", "old.wav", "64"),
        ("decode", "large.npy", "old.npz", "ending"),
        ("decode", "own.npz", "old.wav", "numpy.save"),
        ("decode", "empty.npy", "old.flac", "no frames"),
    ],
)
def test_a_mistake_is_named_and_loses_nothing(mimi, tmp_path, command, source, output, message):
    soundfile.write(tmp_path / "in.wav", voice(1, 24000), 24000)
    np.save(tmp_path / "large.npy", np.full((1, 3), 64))
    np.save(tmp_path / "empty.npy", np.zeros((1, 0), int))
    np.savez(tmp_path / "own.npz", codes=np.zeros((1, 3), int))
    for name in ("text.wav", output):
        (tmp_path / name).write_text("kept")
    done = spawn(command, mimi.path, tmp_path / source, tmp_path / output)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr
    assert (tmp_path / output).read_text() == "kept"
