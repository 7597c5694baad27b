"""Each encoder beside llama.cpp's `ggml_quantize_chunk`, on one thread: weighted squared error, and speed."""

import ctypes
import time
from pathlib import Path

import numpy as np
from peer import arguments, print_header, print_row

import ferrule
from ferrule.convert.importance import read_importance
from ferrule.formats.encoders.efforts import EFFORTS
from ferrule.formats.tensor_types import TENSOR_TYPES

parser = arguments(__doc__)
parser.add_argument("model", type=Path, help="an F16 file whose rows divide by 256")
parser.add_argument("imatrix", type=Path, help="its importance matrix, from llama-imatrix")
parser.add_argument("--types", default=" ".join(EFFORTS))
args = parser.parse_args()

ggml = ctypes.CDLL(str(next(args.peer.glob("*ggml-base.*"))))
ggml.ggml_quantize_chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
with ferrule.gguf.open(args.model) as file:
    columns = list(read_importance(args.imatrix).columns.items())[::3][:12]
    samples = [(file.tensors[name].numpy()[100:116].copy(), importance.ravel()) for name, importance in columns]


def ours(kind, x, importance):
    return ferrule.quantize(x, kind, importance, threads=1)


def theirs(kind, x, importance):
    if importance is None and ggml.ggml_quantize_requires_imatrix(kind.id) & 1:
        importance = np.ones(x.shape[1], np.float32)
    raw = np.empty((len(x), kind.row_bytes(x.shape[1])), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    ggml.ggml_quantize_chunk(kind.id, x.ctypes.data, raw.ctypes.data, 0, *x.shape, weights)
    return raw


def compare(kind, weighted):
    """The worst tensor's ratio of errors, and the ratio of speeds."""
    ratios, seconds = [], {ours: 0, theirs: 0}
    for x, importance in samples:
        errors = []
        for encode in seconds:
            times = []
            for _ in range(3):
                start = time.perf_counter()
                raw = encode(kind, x, importance if weighted else None)
                times.append(time.perf_counter() - start)
            seconds[encode] += min(times)
            errors.append(((ferrule.dequantize(raw, kind) - x) ** 2 * (importance if weighted else 1)).sum())
        ratios.append(errors[0] / errors[1])
    return f"{max(ratios):.3f}", f"{seconds[theirs] / seconds[ours]:.1f}"


print_header("Type", "Error", "Speed", "Error, with importance", "Speed, with importance")
for name in args.types.split():
    print_row(name, *compare(TENSOR_TYPES[name], False), *compare(TENSOR_TYPES[name], True))
