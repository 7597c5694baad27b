"""No audio is lost or changed without a word, on its way in or out."""

import errno
import io
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal
from support.codecs import voice

import ferrule
from ferrule.audio import sound_files
from ferrule.audio.sound_files import read_sound, write_sound

RATE = 24000
posix = pytest.mark.skipif(os.name != "posix", reason="needs named pipes, signals or limits on files")


def content(kind, seconds=3, **options):
    soundfile.write(file := io.BytesIO(), voice(seconds, RATE), RATE, format=kind, **options)
    return file.getvalue()


def samples(data):
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


def read(path, data=None):
    if data is not None:
        path.write_bytes(data)
    with read_sound(path) as sound:
        audio = np.concatenate(list(sound.blocks()))[:, 0]
    assert (sound.length, sound.rate) == (len(audio), RATE)
    return audio


def write(path, audio):
    with write_sound(path, RATE, 1, len(audio)) as put:
        put(audio)


def without_xing(data):
    return data[data.index(data[:2], data.index(b"Xing")) :]


@posix
@pytest.mark.parametrize("ending", ["wav", "flac", "ogg", "mp3", "aiff", "rf64"])
@pytest.mark.parametrize("missing", [1, 200, 5000])
def test_a_failed_write_names_its_cause_and_keeps_the_older_file(tmp_path, ending, missing):
    import resource

    write(path := tmp_path / f"a.{ending}", audio := voice(3, RATE))
    older, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ferrule.Error, match=os.strerror(errno.EFBIG)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(older) - missing, limits[1]))
        try:
            write(path, audio)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == older and list(tmp_path.iterdir()) == [path]


@posix
def test_ctrl_c_within_a_write_is_not_swallowed(tmp_path, monkeypatch):
    plain = sound_files._Output.write

    def interrupted(self, data):
        monkeypatch.undo()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return plain(self, data)

    with pytest.raises(KeyboardInterrupt), write_sound(tmp_path / "a.flac", RATE, 1, 3 * RATE) as put:
        monkeypatch.setattr(sound_files._Output, "write", interrupted)
        put(voice(3, RATE))
    assert not list(tmp_path.iterdir())


def test_a_long_block_is_written_as_ogg(tmp_path):
    """In a process of its own, since too long a write overflows the stack."""
    script = (
        "import sys, pathlib, numpy; from ferrule.audio.sound_files import write_sound\n"
        "with write_sound(pathlib.Path(sys.argv[1]), 24000, 1, 2400000) as put: put(numpy.zeros(2400000, 'f'))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.ogg"], check=True)
    assert soundfile.info(tmp_path / "a.ogg").frames == 2_400_000


@pytest.mark.parametrize("kind", sorted({*soundfile.available_formats()} - {"RAW", "SD2", "XI", "WVE", "HTK", "SDS"}))
def test_a_whole_file_is_read_without_a_word_whatever_its_name(tmp_path, caplog, kind):
    data = content(kind)
    np.testing.assert_allclose(read(tmp_path / "a.raw", data), samples(data), atol=1e-6)
    assert not caplog.text


def test_an_mp3_of_a_low_bitrate_is_whole_between_blocks(tmp_path):
    data = content("MP3", 21, bitrate_mode="CONSTANT", compression_level=0.9)
    np.testing.assert_allclose(read(tmp_path / "a.mp3", data), samples(data), atol=1e-6)


def test_a_length_that_the_header_leaves_open(tmp_path, caplog):
    flac, wav = content("FLAC"), content("WAV")
    assert_array_equal(read(tmp_path / "a.flac", flac[:22] + bytes(4) + flac[26:]), samples(flac))
    assert_array_equal(read(tmp_path / "a.wav", wav[:40] + b"\xff" * 4 + wav[44:]), samples(wav))
    assert not caplog.text


def test_an_mp3_without_a_length_is_read_to_its_end(tmp_path, caplog):
    audio = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, RATE), np.zeros(11 * RATE), voice(1, RATE)])
    soundfile.write(path := tmp_path / "a.mp3", audio, RATE, bitrate_mode="VARIABLE", compression_level=0.5)
    whole, bare = samples(path.read_bytes()), without_xing(path.read_bytes())
    assert len(samples(bare)) < len(whole)  # the guess from its first frame
    np.testing.assert_allclose(read(path, bare)[1105:][: len(whole)], whole, atol=1e-6)  # after the coder's delay
    assert not caplog.text


def test_tags_are_not_taken_for_audio(tmp_path, caplog):
    mp3, wav, picture = content("MP3"), content("WAV"), np.random.default_rng(0).bytes(1 << 21)
    front = b"ID3\3\0\0\1\0\0\0" + picture
    for data, tagged in [
        (mp3, front + mp3 + b"TAG" + b" " * 125),
        (flac := content("FLAC"), flac + b"TAG" + b" " * 125),
        (mp3, mp3 + b"APETAGEX" + picture),
        (without_xing(mp3), front + without_xing(mp3) + b"TAG" + b" " * 125),
        (wav, wav + b"id3 " + len(front).to_bytes(4, "little") + front),
    ]:
        assert_array_equal(read(tmp_path / "tagged", tagged), read(tmp_path / "plain", data))
    assert not caplog.text


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "RF64", "W64", "AU", "OGG", "MP3"])
def test_a_cut_file_gives_what_it_has_with_a_warning(tmp_path, caplog, kind):
    data = content(kind, 8)
    audio = read(tmp_path / "cut", data[: len(data) // 2])
    assert 2 * RATE < len(audio) < 5 * RATE and caplog.text.count("cut short") == 1
    np.testing.assert_allclose(audio, samples(data)[: len(audio)], atol=1e-6)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3"])
def test_joined_files_are_refused(tmp_path, kind):
    with pytest.raises(ferrule.Error, match="RIFF" if kind == "WAV" else r"after the 3\.00 s .* joined"):
        read(tmp_path / "two", content(kind) * 2)


def test_an_mp3_that_breaks_off_is_refused_unless_only_padding_follows(tmp_path):
    bare = without_xing(content("MP3"))
    assert_array_equal(read(tmp_path / "padded", bare + bytes(4000)), read(tmp_path / "plain", bare))
    soundfile.write(other := tmp_path / "other.mp3", voice(3, 44100), 44100)
    for data in (bare + bytes(4000) + bare, bare + other.read_bytes()):
        with pytest.raises(ferrule.Error, match="goes on after"):
            read(tmp_path / "broken", data)


@posix
@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3"])
def test_a_pipe_is_read_like_a_file(tmp_path, kind):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(pipe.write_bytes, data := content(kind))
        assert_array_equal(read(pipe), read(tmp_path / "file", data))
