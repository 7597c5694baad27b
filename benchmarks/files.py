"""The files that the benchmarks time, each made in the working folder when it is first wanted."""

import sys
from pathlib import Path

import numpy as np
from peer import FERRULE, run

import ferrule
from ferrule.formats.encode import can_encode
from ferrule.formats.tensor_types import TENSOR_TYPES
from ferrule.gguf.writer import TensorData, write

# Those that llama.cpp takes as weights, less F32
FORMATS = [
    name
    for name, kind in TENSOR_TYPES.items()
    if name in ("F16", "BF16") or (kind.quantized and can_encode(kind) and name not in ("Q8_1", "Q8_K"))
]
CUT_LAYERS = 6


def smol(work, size, kind):
    if not (path := work / f"{size}-{kind}.gguf").exists():
        run(*FERRULE, "convert", f"HuggingFaceTB/SmolLM2-{size}-Instruct", path, "--type", kind)
    return path


def realistic(work, name):
    if not (path := work / f"{name}.gguf").exists():
        run(sys.executable, Path(__file__).with_name("realistic.py"), work, name)
    return path


def all_in(work, name, layers=CUT_LAYERS):
    """The first layers of the 1.7B shape. Every matrix has this format, and repeats a few real rows."""
    if (path := work / f"{layers}-layers-{name}.gguf").exists():
        return path
    with ferrule.gguf.open(smol(work, "1.7B", "F16")) as file:
        kind, sample = TENSOR_TYPES[name], ferrule.quantize(file.tensors["blk.3.ffn_up.weight"].numpy()[:64], name)

        def filled(shape):
            return TensorData(shape, kind, lambda: [np.resize(sample, (shape[0], kind.row_bytes(shape[1])))])

        tensors = {
            key: filled(tensor.shape) if len(tensor.shape) == 2 else tensor
            for key, tensor in file.tensors.items()
            if not key.startswith("blk.") or int(key.split(".")[1]) < layers
        }
        write(path, file.typed_metadata | {"llama.block_count": layers}, tensors)
    return path
