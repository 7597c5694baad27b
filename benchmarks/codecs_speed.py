"""Each codec at its published size, through `ferrule.Codec` in F16, beside its reference implementation in F32.

Mimi has its real weights, and the others seeded ones. The two sides take turns, and each figure is a median.
"""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from peer import print_header, print_row

import ferrule
from ferrule.base.machine import usable_cores
from ferrule.store.resolve import resolve

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.codecs import BUILDERS, mimi_reference, voice

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("codecs", nargs="*", default=[name for name in BUILDERS if name != "moss"])
parser.add_argument("--seconds", type=float, default=10)
parser.add_argument("--type", default="F16")
parser.add_argument("--lossy", action="store_true")
parser.add_argument("--threads", type=int, default=usable_cores())
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()
torch.set_num_threads(args.threads)


def race(name, work, ours, theirs, rounds=args.rounds, calls=1):
    times = {ours: [], theirs: []}
    for _ in range(rounds + 1):  # the first warms up
        for side, own in times.items():
            time.sleep(0.05)  # for the other side's threads to stop spinning
            start = time.perf_counter()
            for _ in range(calls):
                side()
            own.append((time.perf_counter() - start) / calls)
    mine, peer = (1000 * statistics.median(own[1:]) for own in times.values())
    print_row(name, work, f"{mine:,.1f}", f"{peer:,.1f}", f"{peer / mine:.1f}")


def race_frames(codec, model, audio, codes):
    encoder, decoder, frame = codec.encoder(8), codec.decoder(), torch.from_numpy(codes[None, :, :1]).long()
    decoder.push(codes), encoder.push(audio)
    kept = {"use_streaming": True, "num_quantizers": 8}
    cache = transformers.DynamicCache(config=model.config)

    def their_encode():
        result = model.encode(torch.from_numpy(audio[None, None, : codec.hop]), **kept)
        kept.update(encoder_cache=result.encoder_cache, padding_cache=result.padding_cache)

    race("mimi", "one frame, encode", partial(encoder.push, audio[: codec.hop]), their_encode, calls=40)
    their_decode = partial(model.decode, frame, decoder_cache=cache)
    race("mimi", "one frame, decode", partial(decoder.push, codes[:, :1]), their_decode, calls=40)


def measure(name, folder):
    if name == "mimi":
        source = "kyutai/mimi"
        reference = mimi_reference(transformers.MimiModel.from_pretrained(source))
    else:
        source, reference = folder, BUILDERS[name](folder, small=False)
    if not reference:
        return
    codec = ferrule.Codec(f"{source}:{args.type}", threads=args.threads, lossy=args.lossy)
    rate, books = codec.sample_rate, [8] if name == "mimi" else []
    audio = voice(args.seconds, rate, codec.channels)
    if not codec.codebooks:
        encode = partial(codec.encode_latents, audio, rate)
        race(name, "encode", encode, partial(reference.encode_latents, audio))
        race(name, "decode", *(partial(side.decode_latents, encode()) for side in (codec, reference)))
    elif reference.encode:
        encode = partial(codec.encode, audio, rate, *books)
        race(name, "encode", encode, partial(reference.encode, audio, *books))
        race(name, "decode", partial(codec.decode, encode()), partial(reference.decode, encode().array, audio))
    else:
        codes = np.random.default_rng(0).integers(codec.codebook_size, size=(1, len(audio) // codec.hop))
        race(name, "decode", partial(codec.decode, codes), partial(reference.decode, codes, None))
    if name == "mimi":
        race_frames(codec, reference.model, audio, encode().array)
    small, plain = (resolve(f"{source}:{kind}").stat().st_size for kind in ("Q8_0", "F16"))
    print(f"{name}: {plain / 1e6:.0f} MB in F16, and {small / plain:.3f} of that in Q8_0", file=sys.stderr)


print_header("Codec", "Work", "Ferrule, ms", "Reference, ms", "Ratio")
for name in args.codecs:
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        measure(name, Path(folder))
