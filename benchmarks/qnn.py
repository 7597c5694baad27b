"""Full-size checks of the QNN back end against the CPU, on whatever `qnn:htp` is here. It fails if one falls short.

Each takes a minute or two on the emulator. Compiled graphs are cached, which makes a second run shorter.
"""

import argparse
import logging
import re
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import ferrule
from ferrule.api.packages import export
from ferrule.backends.qnn import provider
from ferrule.backends.qnn.backend import QnnBackend
from ferrule.backends.qnn.chips import CHIPS
from ferrule.store.resolve import resolve

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse keeper counted 214 steps every evening, and wrote the weather in a green ledger. Ships bound for "
    "Lisbon passed at dusk; their captains never saw him. In the winter of 1893 the oil froze, so he burned the "
    "furniture, chair by chair, until the supply boat came.\n\ndef mean(values):\n    return sum(values) / len(values)"
)


class Compilations(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += record.getMessage().startswith("Compiling")


def divergence(expected, actual):
    p, q = (each - np.logaddexp.reduce(each.astype(np.float64), axis=1, keepdims=True) for each in (expected, actual))
    return (np.exp(p) * (p - q)).sum(axis=1).mean()


def compare(label, model, base="cpu", tokens=None):
    ours, theirs = ferrule.LLM(model, "qnn", args.threads), ferrule.LLM(model, base, args.threads)
    ids = ours.tokenize(TEXT)[:tokens]
    kl = divergence(theirs.logits(ids), ours.logits(ids))
    print(f"{label} on {ours.device}: KL from {base} {kl:.1e} over {len(ids)} tokens", flush=True)
    assert kl < 0.01
    return ours


def first_layers(kind, count=3):
    """SmolLM2 with only so many layers, and every matrix in this type."""
    path = folder / f"{kind}.gguf"
    with ferrule.gguf.open(resolve(f"{SMOL}:F16")) as file:
        tensors = {
            name: ferrule.gguf.TensorData.stored(ferrule.quantize(x.numpy(), kind), kind) if len(x.shape) > 1 else x
            for name, x in file.tensors.items()
            if not (layer := re.match(r"blk\.(\d+)", name)) or int(layer[1]) < count
        }
        ferrule.gguf.write(path, file.typed_metadata | {"llama.block_count": count}, tensors)
    return path


def logits():
    assert compare("SmolLM2-135M F16", f"{SMOL}:F16", tokens=args.tokens).device == "qnn:htp"


def greedy():
    for start in ("first", "second"):
        before, llm = compilations.count, ferrule.LLM(f"{SMOL}:F16", "qnn", args.threads)
        reply = llm.generate("The capital of France is", 8, speculate=False)
        print(f"The {start} start compiled {compilations.count - before} graphs: {reply.text!r}", flush=True)
        llm.close()
    expected = ferrule.LLM(f"{SMOL}:F16", "cpu", args.threads).generate("The capital of France is", 8)
    print(f"{sum(a == b for a, b in zip(reply.tokens, expected.tokens, strict=True))} tokens are the CPU's")
    assert reply.tokens == expected.tokens and compilations.count == before


def quantized():
    sizes = {}
    for kind in ("F16", "Q8_0", "Q4_0"):
        with mock.patch.object(provider, "_opened", wraps=provider._opened) as opened:
            compare(f"3 layers in {kind}", first_layers(kind), "reference", 16)  # the CPU rounds activations to int8
        sizes[kind] = sum(len(call.args[1]) for call in opened.call_args_list if len(call.args) == 2)
        ratio = sizes[kind] / sizes["F16"]
        print(f"Binaries: {sizes[kind] / 1e6:.1f} MB, {ratio:.3f} of F16's", flush=True)
        assert ratio < {"F16": 2, "Q8_0": 0.65, "Q4_0": 0.4}[kind]


def split():
    with mock.patch.multiple(QnnBackend, free_memory=lambda _: 600_000_000, shares_memory=False):
        assert "cpu" in compare("SmolLM2-135M F16, with 600 MB", f"{SMOL}:F16", tokens=16).device


def mimi():
    ours, theirs = (ferrule.Codec("kyutai/mimi", device, args.threads) for device in ("qnn", "cpu"))
    if args.audio:
        import soundfile

        audio, rate = soundfile.read(args.audio, dtype="float32")
    else:  # a voice's harmonics, with vibrato
        rate, phase = 24000, 2 * np.pi * np.cumsum(150 + 30 * np.sin(np.arange(240000) / 2000)) / 24000
        audio = np.float32(sum(np.sin(phase * n) / n for n in range(1, 20)) / 10)
    codes = theirs.encode(audio[: int(rate * args.seconds)], rate, 8)
    expected = theirs.decode(codes)
    level = 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(expected - ours.decode(codes)))
    print(f"Mimi's decoder: {level:.1f} dB against the CPU over {len(expected) / ours.sample_rate:.1f} s")
    assert level >= 40


def chips():
    model = args.exported or first_layers("Q4_0", 1)
    for name in args.chips:
        package = export(model, path := folder / f"{name}.gguf", name, 256)
        before = compilations.count
        compare(f"A package for {package.chip}", path, "reference", 1)
        assert compilations.count == before


CHECKS = {check.__name__: check for check in (logits, greedy, quantized, split, mimi, chips)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checks", nargs="*", help=f"by default all: {', '.join(CHECKS)}")
parser.add_argument("--threads", type=int)
parser.add_argument("--tokens", type=int, default=64, help="for logits")
parser.add_argument("--chips", nargs="+", default=[name for name, chip in CHIPS.items() if not chip.fault])
parser.add_argument("--exported", help="the model for chips, in place of one layer of SmolLM2")
parser.add_argument("--audio", type=Path, help="for Mimi, in place of a synthetic voice")
parser.add_argument("--seconds", type=float, default=2.4, help="of audio")
args = parser.parse_args()
log = logging.getLogger("ferrule.backends.qnn")
log.setLevel(logging.INFO)
log.addHandler(compilations := Compilations())
with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    for check in args.checks or CHECKS:
        started = time.perf_counter()
        CHECKS[check]()
        print(f"{check} took {time.perf_counter() - started:.0f} s", flush=True)
