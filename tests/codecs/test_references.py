"""Each architecture against its reference implementation, with seeded random weights."""

import numpy as np
import pytest
from support.codecs import BUILDERS, voice
from support.models import decibels

import ferrule

# One sample; less than a frame; and lengths that are no multiple of any hop
LENGTHS = [1, 700, 30_011, 150_001]


def clip(codec, length):
    return voice(length / codec.sample_rate, codec.sample_rate, codec.channels, seed=length)


def check(codec, reference, length):
    if not reference:
        pytest.skip("FERRULE_TEST_MOSS does not name a checkout of OpenMOSS/MOSS-Audio-Tokenizer")
    audio, random = clip(codec, length), np.random.default_rng(length)
    if reference.encode_latents:
        assert decibels(reference.encode_latents(audio), codec.encode_latents(audio, codec.sample_rate)) > 80
    if reference.encode:
        expected, codes = reference.encode(audio), codec.encode(audio, codec.sample_rate)
        assert codes.array.dtype == np.int32 and codes.array.shape == expected.shape
        assert (codes.array == expected).mean() >= 0.99
        decoded, wanted = codec.decode(codes), reference.decode(codes.array, audio)[:length]
        assert decoded.dtype == np.float32 and decoded.shape == audio.shape
        assert decibels(wanted, decoded[: len(wanted)]) > 80
    frames = length // codec.hop + 1
    if reference.decode and not codec.has_scales and codec.architecture != "snac":
        array = random.integers(codec.codebook_size, size=(codec.codebooks, frames))
        wanted = reference.decode(array, None)
        assert decibels(wanted, codec.decode(array)[: len(wanted)]) > 80
    if reference.decode_latents:
        latents = random.standard_normal((frames, codec.latent_width), np.float32)
        assert decibels(reference.decode_latents(latents), codec.decode_latents(latents)) > 80


@pytest.mark.parametrize("name", BUILDERS)
def test_the_cpu_matches_the_reference(seeded, name):
    _, reference, codec = seeded(name)
    for length in LENGTHS:
        check(codec, reference, length)


@pytest.mark.parametrize("name", BUILDERS)
def test_the_reference_back_end_matches_too(seeded, name):
    _, reference, codec = seeded(name)
    with ferrule.Codec(codec.path, device="reference") as plain:
        for length in LENGTHS[:3]:
            check(plain, reference, length)


@pytest.mark.parametrize("length", [47_520, 47_521, 47_680, 47_999 + 47_520 - 320, 48_000, 48_001])
def test_encodec_where_its_chunks_meet(seeded, length):
    _, reference, codec = seeded("encodec_48k")
    check(codec, reference, length)
