"""The convolutions of DAC and SNAC: dilated residual units with the periodic activation Snake, padded on both sides."""

import math

import numpy as np

from ferrule.graph import build
from ferrule.graph.expression import sin, square
from ferrule.graph.nodes import Tensor
from ferrule.layers.activations import tanh
from ferrule.layers.basic import linear
from ferrule.layers.chain import Chain, signal
from ferrule.layers.convolution import CENTRED, convolve, depthwise, stride_of, upsample
from ferrule.layers.derived import constant, decoded
from ferrule.layers.weights import Weights

_DILATIONS = 1, 3, 9
_TAPS = 7


def strides(weights: Weights) -> list[int]:
    """Of an encoder. Each doubles the channels."""
    first = weights.count("first.bias")
    return [stride_of(weights, f"{n}.resample", 2 * (first << n) ** 2) for n in weights.layers("{}.resample.weight")]


def descend(weights: Weights, chain: Chain) -> Tensor:
    """From audio to the frames' rate."""
    rates = strides(weights)
    x = convolve(weights, "first", signal(math.prod(rates[:-1]), 1), weights.count("first.bias"), CENTRED)
    for level, stride in enumerate(rates):
        block = weights.within(f"{level}")
        x = _units(block, chain.cut(x, stride) if level == len(rates) - 1 else x)
        x = convolve(block, "resample", snake(block, "snake", x), 2 * x.shape[-1], CENTRED, stride=stride)
    return x


def ascend(weights: Weights, chain: Chain, x: Tensor, *, short: bool) -> Tensor:
    """From the frames' rate to audio."""
    for level in weights.layers("{}.resample.weight"):
        block = weights.within(f"{level}")
        x = snake(block, "snake", chain.cut(x) if level == 1 else x)
        x = upsample(block, "resample", x, block.count("resample.bias"), CENTRED, short=short)
        x = _units(block, _noisy(block, x) if "noise.weight" in block else x)
    return build.elementwise(tanh, convolve(weights, "last", snake(weights, "snake", x), 1, CENTRED))


def snake(weights: Weights, name: str, x: Tensor) -> Tensor:
    width = x.shape[-1]
    if weights.count(f"{name}.alpha", width) != 1:
        raise weights.misfit(f"{name}.alpha", f"its layer has {width} channels")
    alpha = decoded(weights.find(f"{name}.alpha")).ravel()
    vectors = (build.parameter(constant(each), width) for each in (alpha, 1 / (alpha + np.float32(1e-9))))
    return build.elementwise(lambda x, alpha, inverse: x + inverse * square(sin(alpha * x)), x, *vectors)


def keep_width(weights: Weights, name: str, x: Tensor, dilation: int = 1) -> Tensor:
    """A convolution that may be depthwise."""
    if weights.count(f"{name}.weight", x.shape[-1]) == _TAPS:
        return depthwise(weights, name, x, CENTRED, dilation)
    return convolve(weights, name, x, x.shape[-1], CENTRED, dilation=dilation)


def _units(weights: Weights, x: Tensor) -> Tensor:
    for index, dilation in enumerate(_DILATIONS):
        unit = weights.within(f"unit{index}")
        inner = keep_width(unit, "conv1", snake(unit, "snake1", x), dilation)
        x = build.add(x, linear(unit, "conv2", snake(unit, "snake2", inner), x.shape[-1]))
    return x


def _noisy(weights: Weights, x: Tensor) -> Tensor:
    """One white noise for all channels, at a level that each works out from the signal."""
    steps, width = x.shape
    noise = build.matmul(build.floats(weights.prefix, steps, 1), constant(np.ones((width, 1))), round_activations=False)
    return build.elementwise(lambda x, noise, level: x + noise * level, x, noise, linear(weights, "noise", x, width))
