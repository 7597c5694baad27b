"""Audio and codes as callers really hold them."""

import dataclasses

import numpy as np
import pytest
import soxr
from numpy.testing import assert_array_equal
from support.codecs import voice

import ferrule


@pytest.fixture
def mimi(seeded):
    return seeded("mimi").codec


def test_every_form_of_the_same_audio_gives_the_same_codes(mimi):
    whole = (voice(1, 24000) * 32768).astype(np.int16)
    floats = whole / np.float32(32768)
    expected = mimi.encode(floats, 24000).array
    for audio in (whole, floats.astype(np.float64), floats[:, None], np.stack([floats] * 2).T, floats.repeat(2)[::2]):
        assert_array_equal(mimi.encode(audio, np.int64(24000)).array, expected)


def test_other_rates_and_channels_are_converted_and_reported(mimi, caplog):
    audio = voice(1, 44100, 2)
    codes = mimi.encode(audio, 44100)
    assert "mixed down" in caplog.text and "44100 Hz" in caplog.text
    assert (codes.source_rate, codes.source_channels, codes.source_length, codes.length) == (44100, 2, 44100, 24000)
    assert (codes.array == mimi.encode(soxr.resample(audio.mean(axis=1), 44100, 24000), 24000).array).mean() > 0.99


@pytest.mark.parametrize("name", ["mimi", "dac_24k", "snac_44k", "encodec_48k", "wavtokenizer"])
@pytest.mark.parametrize("length", [0, 1, 1919, 50_021])
def test_a_file_of_codes_gives_the_original_length(seeded, tmp_path, name, length):
    codec = seeded(name).codec
    audio = voice(3, codec.sample_rate, codec.channels)[:length]
    codes = codec.encode(audio, codec.sample_rate)
    codes.save(tmp_path / "clip.npz")
    decoded = codec.decode(ferrule.Codes.load(tmp_path / "clip.npz"))
    assert decoded.shape == audio.shape
    assert_array_equal(decoded, codec.decode(codes))


def test_version_1_of_the_file_of_codes(mimi, tmp_path):
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    fields = {"array": array, "scales": [], "codec": "mimi", "signature": mimi.encode(np.zeros(1), 24000).signature}
    fields |= {"sample_rate": 24000, "channels": 1, "length": 5000}
    fields |= {"source_rate": 48000, "source_channels": 2, "source_length": 10000}
    np.savez(tmp_path / "1.npz", version=1, **fields)
    assert_array_equal(mimi.decode(ferrule.Codes.load(tmp_path / "1.npz")), mimi.decode(array)[:5000])
    np.savez(tmp_path / "2.npz", version=2, **fields)
    with pytest.raises(ferrule.Error, match="Upgrade"):
        ferrule.Codes.load(tmp_path / "2.npz")


@pytest.mark.parametrize("name", ["mimi", "dac", "encodec"])
def test_fewer_codebooks_in_any_integer_type(seeded, name):
    _, reference, codec = seeded(name)
    audio = voice(1, codec.sample_rate)
    array = codec.encode(audio, codec.sample_rate, codebooks=2).array
    assert_array_equal(array, codec.encode(audio, codec.sample_rate).array[:2])
    for dtype in (np.int64, np.uint8, ">i2"):
        np.testing.assert_allclose(codec.decode(array.astype(dtype)), reference.decode(array, None), atol=1e-4)


@pytest.mark.parametrize(
    ("audio", "rate", "codebooks", "message"),
    [
        ([0.0, 0.1], 24000, None, "NumPy array"),
        (np.zeros(9, np.int32), 24000, None, "int32"),
        (np.zeros((2, 24000)), 24000, None, "audio.T"),
        (np.array([0, np.nan]), 24000, None, "finite"),
        (np.array([0, 20000.0]), 24000, None, "full scale"),
        (np.zeros(9), 24, None, "sample rate"),
        (np.zeros(9), 24000, 0, "codebooks"),
        (np.zeros(9), 24000, 33, "codebooks"),
    ],
)
def test_bad_audio_is_refused(mimi, audio, rate, codebooks, message):
    with pytest.raises(ferrule.Error, match=message):
        mimi.encode(audio, rate, codebooks)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[0, 64]]), "64"),
        (np.array([[0, -1]]), "-1"),
        (np.array([[1 << 32]]), "4294967296"),
        (np.zeros((33, 3), int), "1 to 32 codebooks"),
        (np.zeros((2, 3)), "integers"),
        (np.zeros(3, int), "codebooks, frames"),
    ],
)
def test_bad_codes_are_refused_and_the_stream_goes_on(mimi, array, message):
    good, decoder = np.ones((2, 4), int), mimi.decoder()
    first = decoder.push(good[:, :2])
    with pytest.raises(ferrule.Error, match=message):
        decoder.push(array)
    assert_array_equal(np.concatenate([first, decoder.push(good[:, 2:])]), mimi.decode(good))


def test_codes_that_do_not_belong_are_refused(seeded, mimi):
    codes = mimi.encode(voice(1, 24000), 24000, 2)
    for codec, given, message in [
        (seeded("encodec").codec, codes, "from mimi"),
        (mimi, dataclasses.replace(codes, signature=codes.signature[::-1]), "another mimi"),
        (mimi, dataclasses.replace(codes, array=codes.array[:, 1:]), "whole clip"),
        (seeded("encodec_48k").codec, codes.array, "scale"),
    ]:
        with pytest.raises(ferrule.Error, match=message):
            codec.decode(given)


def test_what_a_codec_cannot_do_is_named(seeded, mimi, small_model):
    for call, message in [
        (lambda: seeded("xcodec2").codec.encode(np.zeros(9), 16000), "only decodes"),
        (lambda: seeded("pocket").codec.encode(np.zeros(9), 24000), "no codebooks"),
        (lambda: seeded("neucodec").codec.decode(np.zeros((1, 15_001), int)), "300 s"),
        (lambda: mimi.decode_latents(np.zeros((3, 5))), r"\[frames, 64\]"),
        (lambda: ferrule.Codec(mimi.path, lossy=True), "quantized"),
        (lambda: ferrule.Codec(small_model), "is a language model"),
        (lambda: ferrule.LLM(mimi.path), "is an audio codec"),
    ]:
        with pytest.raises(ferrule.Error, match=message):
            call()


@pytest.mark.parametrize("shape", [(1, 48), (2, 48), (1, 3)])
def test_a_short_piece_whose_channels_may_come_first_is_refused(mimi, shape):
    encoder = mimi.encoder()
    with pytest.raises(ferrule.Error, match=r"audio\.T"):
        encoder.push(np.zeros(shape))
    pieces = [encoder.push(np.zeros((48, shape[1]))), encoder.push(np.zeros(shape)), encoder.flush()]
    assert encoder.labelled(np.concatenate(pieces, axis=1)).source_length == 48 + shape[0]


def test_coarse_rows_must_repeat_over_their_stride(seeded):
    codec = seeded("snac").codec
    good = codec.encode(voice(1, 24000), 24000).array
    bad = good.copy()
    bad[0, 5] ^= 1
    with pytest.raises(ferrule.Error, match=r"row 0 lasts 4 frames.* frame 5"):
        codec.decode(bad)
    decoder = codec.decoder()
    first = decoder.push(good[:, :5])
    with pytest.raises(ferrule.Error, match="frame 5"):
        decoder.push(bad[:, 5:6])
    assert_array_equal(np.concatenate([first, *decoder.finish(good[:, 5:])]), codec.decode(good))


def test_scales_are_not_dropped_in_saving(seeded, tmp_path):
    with pytest.raises(ferrule.Error, match="scales"):
        seeded("encodec_48k").codec.encode(voice(1, 48000, 2), 48000).save(tmp_path / "codes.npy")
    assert not list(tmp_path.iterdir())
