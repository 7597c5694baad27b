"""kyutai/mimi against transformers, on a clip that is far longer than its attention's window."""

import numpy as np
import pytest
import transformers
from support.codecs import mimi_reference, voice
from support.models import decibels

import ferrule
from ferrule.store.resolve import original, parse, resolve

MIMI = "kyutai/mimi"


def test_each_file_type_matches_transformers():
    reference = mimi_reference(transformers.MimiModel.from_pretrained(original(parse(MIMI))).requires_grad_(False))
    audio = voice(24, 24000)
    codes = reference.encode(audio, 8)
    decoded = reference.decode(codes, audio)
    for suffix, equal, least in [(":F32", 0.999, 90), ("", 0.99, 55), (":Q8_0", 0.96, 37)]:
        with ferrule.Codec(MIMI + suffix) as codec:
            assert (codec.encode(audio, 24000, 8).array == codes).mean() >= equal, suffix
            assert decibels(decoded, codec.decode(codes)) >= least, suffix
    assert resolve(f"{MIMI}:Q8_0").stat().st_size < 0.6 * resolve(MIMI).stat().st_size


def test_latents_decode_as_well_as_all_the_codebooks():
    audio = voice(4, 24000)
    with ferrule.Codec(MIMI) as codec:
        results = codec.decode_latents(codec.encode_latents(audio, 24000)), codec.decode(codec.encode(audio, 24000))
    through_latents, through_codes = (np.corrcoef(audio, each)[0, 1] for each in results)
    assert through_codes > 0.7 and through_latents == pytest.approx(through_codes, abs=0.05)
