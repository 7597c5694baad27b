"""However a clip is cut up, batched or threaded, its results have the same bits."""

import gc
import mmap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.codecs import BUILDERS, voice

import ferrule

ENCODING = [name for name in BUILDERS if name not in ("xcodec2", "neucodec")]
CAUSAL = ["mimi", "pocket", "encodec", "moss", "moss_stereo"]


def cut(array, seed, axis=0):
    """Pieces of very different sizes, empty ones among them."""
    length = array.shape[axis]
    edges = np.cumsum(np.random.default_rng(seed).choice([0, 1, 2, length // 50, length // 7], 40))
    return np.split(array, edges[edges < length], axis)


def streamed(stream, pieces, axis=0):
    return np.concatenate([*map(stream.push, pieces), stream.flush()], axis)


@pytest.mark.parametrize("name", ENCODING)
def test_latents_stream_both_ways(seeded, name):
    codec = seeded(name).codec
    audio = voice(3.217, codec.sample_rate, codec.channels)
    latents = codec.encode_latents(audio, codec.sample_rate)
    for seed in range(2):
        assert_array_equal(streamed(codec.encoder(latents=True), cut(audio, seed)), latents)
        assert_array_equal(streamed(codec.decoder(latents=True), cut(latents, seed)), codec.decode_latents(latents))


@pytest.mark.parametrize("name", sorted({*ENCODING} - {"pocket"}))
def test_codes_stream_both_ways(seeded, name):
    codec = seeded(name).codec
    audio = voice(2.13, 44100, 2)
    codes = codec.encode(audio, 44100)
    assert_array_equal(streamed(codec.encoder(sample_rate=44100), cut(audio, 0), axis=1), codes.array)
    if not codec.has_scales:
        decoded = streamed(codec.decoder(), cut(codes.array, 0, axis=1))
        assert_array_equal(decoded[: codes.length], codec.decode(codes))


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_codec_holds_nothing_back(seeded, name):
    codec = seeded(name).codec
    encoder, decoder = codec.encoder(latents=True), codec.decoder(latents=True)
    audio = voice(2, codec.sample_rate, codec.channels)
    decoder.push(encoder.push(audio[: 8 * codec.hop]))  # EnCodec mirrors its first seven frames
    for frame in range(8, 12):
        latents = encoder.push(audio[frame * codec.hop :][: codec.hop])
        assert len(latents) == 1 and len(decoder.push(latents)) == codec.hop


@pytest.mark.parametrize("name", ["dac_24k", "snac"])
def test_windows_match_the_reference_on_a_long_clip(seeded, name):
    _, reference, codec = seeded(name)
    audio = voice(45, codec.sample_rate)
    codes = codec.encode(audio, codec.sample_rate)
    assert (codes.array == reference.encode(audio)).mean() > 0.999
    wanted = reference.decode(codes.array, audio)[: len(audio)]
    assert np.abs(codec.decode(codes)[: len(wanted)] - wanted).max() < 1e-4


@pytest.mark.parametrize("name", sorted({*ENCODING} - {"pocket"}))
def test_each_clip_of_a_batch_is_as_it_would_be_alone(seeded, name):
    codec = seeded(name).codec
    clips = [voice(seconds, 24000, seed=seed) for seed, seconds in enumerate((1.3, 1 / 24000, 0.4, 2.01, 0.4))]
    together = codec.encode_many(clips, 24000)
    for clip, codes, audio in zip(clips, together, codec.decode_many(together), strict=True):
        assert_array_equal(codes.array, codec.encode(clip, 24000).array)
        assert_array_equal(audio, codec.decode(codes))


@pytest.mark.parametrize("name", ["mimi", "encodec", "dac", "wavtokenizer"])
def test_threads_change_nothing(seeded, name):
    codec, clips = seeded(name).codec, [voice(1 + seed / 3, 24000, seed=seed) for seed in range(6)]
    with ferrule.Codec(codec.path, threads=3) as other, ThreadPoolExecutor(3) as callers:
        results = list(callers.map(lambda clip: other.decode(other.encode(clip, 24000)), clips))
    for clip, result in zip(clips, results, strict=True):
        assert_array_equal(result, codec.decode(codec.encode(clip, 24000)))


def test_no_table_of_positions_runs_out(seeded):
    """Far into a stream, the same frames give the same audio as they do near its start."""
    codec, random = seeded("mimi").codec, np.random.default_rng(0)
    loop, decoder = random.integers(codec.codebook_size, size=(4, 300)), codec.decoder()
    rounds = [decoder.push(loop) for _ in range(16)]
    np.testing.assert_allclose(rounds[-1], rounds[1], atol=1e-4)


@pytest.mark.parametrize("direction", ["encoder", "decoder"])
def test_a_long_streams_memory_stays_flat(seeded, monkeypatch, direction):
    codec, mapped, real = seeded("mimi").codec, [], mmap.mmap
    piece = voice(100 * codec.hop / 24000, 24000) if direction == "encoder" else np.ones((4, 100), int)
    stream = codec.encoder(codebooks=4) if direction == "encoder" else codec.decoder()
    for _ in range(6):  # until its ring of pages has gone round
        stream.push(piece)
    monkeypatch.setattr(mmap, "mmap", lambda *given, **named: mapped.append(given) or real(*given, **named))
    tracemalloc.start()
    try:
        for _ in range(15):  # past frame 2,049
            stream.push(piece)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert not mapped and held < 20_000  # these frames' codes alone take more


def test_a_mimi_file_without_a_window_sees_250_positions(seeded, tmp_path):
    codes = np.random.default_rng(0).integers(64, size=(4, 140))  # each frame has two positions

    def decoded(window):
        with ferrule.gguf.open(seeded("mimi").codec.path) as file:
            keys = {key: value for key, value in file.typed_metadata.items() if key != "codec.sliding_window"}
            ferrule.gguf.write(
                path := tmp_path / f"{window}.gguf",
                keys | ({"codec.sliding_window": window} if window else {}),
                file.tensors,
            )
        with ferrule.Codec(path) as codec:
            return codec.decode(codes)

    unstated = decoded(None)
    assert [np.array_equal(unstated, decoded(window)) for window in (249, 250, 251)] == [False, True, False]


def test_the_noise_of_snac_repeats(tmp_path, seeded):
    reference = BUILDERS["snac"](tmp_path, noise=True)
    with ferrule.Codec(f"{tmp_path}:F32") as codec:
        codes = codec.encode(voice(3, 24000), 24000).array
        audio = codec.decode(codes)
        assert_array_equal(streamed(codec.decoder(), cut(codes, 0, axis=1)), audio)
    quiet = seeded("snac").codec.decode(codes)
    assert np.std(audio - quiet) == pytest.approx(np.std(reference.decode(codes, None) - quiet), rel=0.05)


def test_a_flushed_stream_and_a_closed_codec_say_so(seeded):
    with ferrule.Codec(seeded("mimi").codec.path) as codec:
        encoder, decoder = codec.encoder(), codec.decoder()
        assert encoder.flush().shape == (codec.codebooks, 0)
        with pytest.raises(ferrule.Error, match="flushed"):
            encoder.push(np.zeros(5))
    for late in (decoder.flush, codec.encoder):
        with pytest.raises(ferrule.Error, match="closed"):
            late()


def test_after_closing_codes_can_be_labelled_but_not_decoded(seeded):
    mimi = seeded("mimi").codec
    with ferrule.Codec(mimi.path) as codec:
        encoder = codec.encoder()
        array = streamed(encoder, [audio := voice(1, 24000)], axis=1)
        blocks = codec.decoder().finish(array)
    assert_array_equal(mimi.decode(encoder.labelled(array)), mimi.decode(mimi.encode(audio, 24000)))
    with pytest.raises(ferrule.Error, match="This codec has been closed"):
        next(blocks)


def test_codes_with_scales_stream_by_being_labelled(seeded):
    codec, audio = seeded("encodec_48k").codec, voice(2.5, 48000, 2)
    encoder = codec.encoder()
    blocks = codec.decoder().finish(encoder.labelled(streamed(encoder, cut(audio, 0), axis=1)))
    assert_array_equal(np.concatenate(list(blocks)), codec.decode(codec.encode(audio, 48000)))
