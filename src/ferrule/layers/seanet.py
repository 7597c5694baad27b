"""SEANet, the convolutions between audio and frames. Layers are named by their place in PyTorch's list."""

import math

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers.activations import elu
from ferrule.layers.chain import Chain, signal
from ferrule.layers.convolution import Padding, convolve, stride_of, upsample
from ferrule.layers.recurrent import lstm
from ferrule.layers.weights import Weights

_FAST_LEVELS = 2  # those nearest the audio, which have a graph of their own


def strides(weights: Weights) -> list[int]:
    """Of an encoder. Each doubles the channels."""
    found, channels = list[int](), weights.count("0.bias")
    while f"{3 * len(found) + 1}.block.1.weight" in weights:
        found.append(stride_of(weights, f"{3 * len(found) + 3}", 2 * channels * channels))
        channels *= 2
    return found


def encode(weights: Weights, chain: Chain, audio_channels: int, width: int, padding: Padding) -> Tensor:
    rates = strides(weights)
    x = convolve(weights, "0", signal(math.prod(rates), audio_channels), weights.count("0.bias"), padding)
    for level, stride in enumerate(rates):
        x = chain.cut(x, x.shape[0]) if level == _FAST_LEVELS else x
        x = _activated(_residual(weights.within(f"{3 * level + 1}"), x, padding))
        x = convolve(weights, f"{3 * level + 3}", x, 2 * x.shape[-1], padding, stride=stride)
    x, place = _recurrent(weights, 3 * len(rates) + 1, chain, x, padding)
    return convolve(weights, f"{place + 1}", _activated(x), width, padding)


def decode(weights: Weights, chain: Chain, x: Tensor, audio_channels: int, padding: Padding) -> Tensor:
    x, place = _recurrent(weights, 1, chain, convolve(weights, "0", x, weights.count("0.bias"), padding), padding)
    while f"{place + 2}.block.1.weight" in weights:
        if f"{place + 3 * _FAST_LEVELS + 2}.block.1.weight" not in weights and f"{place + 5}.block.1.weight" in weights:
            x = chain.cut(x, x.shape[0])
        x = upsample(weights, f"{place + 1}", _activated(x), weights.count(f"{place + 1}.bias"), padding)
        x, place = _residual(weights.within(f"{place + 2}"), x, padding), place + 3
    return convolve(weights, f"{place + 1}", _activated(x), audio_channels, padding)


def _activated(x: Tensor) -> Tensor:
    return build.elementwise(elu, x)


def _residual(weights: Weights, x: Tensor, padding: Padding) -> Tensor:
    width = x.shape[-1]
    inner = convolve(weights, "block.1", _activated(x), weights.count("block.1.bias"), padding)
    shortcut = convolve(weights, "shortcut", x, width, padding) if "shortcut.weight" in weights else x
    return build.add(shortcut, convolve(weights, "block.3", _activated(inner), width, padding))


def _recurrent(weights: Weights, place: int, chain: Chain, x: Tensor, padding: Padding) -> tuple[Tensor, int]:
    """The LSTM, if there is one at that place, and the next place."""
    if f"{place}.lstm.weight_ih_l0" not in weights:
        return x, place
    if padding.causal:
        return build.add(x, lstm(weights.within(f"{place}.lstm"), x)), place + 1
    x = chain.cut(x)  # by itself it is causal, so the convolutions around it need only a window of the clip
    return chain.cut(build.add(x, lstm(weights.within(f"{place}.lstm"), x))), place + 1
