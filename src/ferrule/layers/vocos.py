"""What decoders in the style of Vocos share: they work at the frames' rate throughout, and end in a spectrum."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers.activations import silu
from ferrule.layers.basic import layer_norm, linear
from ferrule.layers.chain import Chain, Link, OnHost
from ferrule.layers.convolution import CENTRED, convolve, group_norm
from ferrule.layers.weights import Weights

EPSILON, GROUPS = 1e-6, 32
_OVERLAP = 4  # frames that cover each sample
_LOUDEST_BIN = 100


def resnet_block(weights: Weights, x: Tensor, groups: int = GROUPS, epsilon: float = EPSILON) -> Tensor:
    y = x
    for half in "12":
        activated = build.elementwise(silu, group_norm(weights, f"norm{half}", y, groups, epsilon))
        y = convolve(weights, f"conv{half}", activated, x.shape[-1], CENTRED)
    return build.add(x, y)


def to_audio(weights: Weights, x: Tensor, hop: int, epsilon: float = EPSILON) -> list[Link]:
    width = 2 * (_OVERLAP * hop // 2 + 1)
    spectrum = linear(weights, "head", layer_norm(weights, "last_norm", x, epsilon), width)
    return Chain().end(spectrum, OnHost(partial(_inverse_transform, hop), width, whole=True))


def _inverse_transform(hop: int, frames: NDArray[np.float32]) -> NDArray[np.float32]:
    """[frame, logarithms of magnitudes then phases] -> `hop` samples a frame, through overlapping Hann windows."""
    logarithms, phases = np.split(frames, 2, axis=1)
    magnitudes = np.exp(np.minimum(logarithms, np.log(np.float32(_LOUDEST_BIN))))
    spectrum = np.stack([magnitudes * np.cos(phases), magnitudes * np.sin(phases)], axis=-1).view(np.complex64)[..., 0]
    window = np.hanning(_OVERLAP * hop + 1)[:-1].astype(np.float32).reshape(_OVERLAP, hop)
    pieces = np.fft.irfft(spectrum).reshape(-1, _OVERLAP, hop) * window
    audio, envelope = np.zeros((2, len(frames) + _OVERLAP - 1, hop), np.float32)
    for part in range(_OVERLAP):
        audio[part : part + len(frames)] += pieces[:, part]
        envelope[part : part + len(frames)] += np.square(window[part])
    kept = slice(start := (_OVERLAP - 1) * hop // 2, start + len(frames) * hop)
    return audio.ravel()[kept] / envelope.ravel()[kept]
