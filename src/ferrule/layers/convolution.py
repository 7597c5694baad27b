"""Convolutions over signals [steps, channels]. The number of taps is read from the kernel."""

from dataclasses import dataclass

import numpy as np

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Edges, Window
from ferrule.layers.basic import biased, linear, scaled
from ferrule.layers.derived import Derived, constant, decoded
from ferrule.layers.kernels import kernel_matrix, transposed_kernel_matrix
from ferrule.layers.weights import Weights

MOST_TAPS = 64


@dataclass(frozen=True)
class Padding:
    """A causal convolution pads only before its signal. Another pads both ends, and the start gets any odd step."""

    causal: bool
    edges: Edges = "zeros"

    def window(self, taps: int, stride: int = 1, dilation: int = 1) -> Window:
        total = (taps - 1) * dilation + 1 - stride
        return Window(taps, stride, dilation, total if self.causal else total - total // 2, self.edges)


CAUSAL, CENTRED = Padding(causal=True), Padding(causal=False)


def taps_of(weights: Weights, name: str, pairs: int) -> int:
    """Of a kernel that joins so many pairs of channels."""
    if (taps := weights.count(f"{name}.weight", pairs)) > MOST_TAPS:
        raise weights.misfit(f"{name}.weight", f"a kernel may have at most {MOST_TAPS} taps")
    return taps


def stride_of(weights: Weights, name: str, pairs: int) -> int:
    """A convolution that changes the rate has two taps for each step of its stride."""
    return max(taps_of(weights, name, pairs) // 2, 1)


def convolve(
    weights: Weights, name: str, x: Tensor, channels: int, padding: Padding, *, stride: int = 1, dilation: int = 1
) -> Tensor:
    given = x.shape[-1]
    if (taps := 2 * stride if stride > 1 else taps_of(weights, name, channels * given)) == 1:
        return _normed(weights, name, linear(weights, name, x, channels))
    matrix, window = kernel_matrix(weights, name, channels, given, taps), padding.window(taps, stride, dilation)
    y = build.convolve(x, matrix, window, round_activations=weights.round_activations)
    return _normed(weights, name, biased(weights, name, y, channels))


def depthwise(weights: Weights, name: str, x: Tensor, padding: Padding, dilation: int = 1) -> Tensor:
    channels = x.shape[-1]
    taps = taps_of(weights, name, channels)
    kernel = constant(weights.values(f"{name}.weight", channels, 1, taps).T.ravel())
    return biased(weights, name, build.filter_channels(x, kernel, padding.window(taps, dilation=dilation)), channels)


def upsample(weights: Weights, name: str, x: Tensor, channels: int, padding: Padding, *, short: bool = False) -> Tensor:
    """A transposed convolution, trimmed to a stride of steps for each given. If `short`, an odd stride loses one."""
    steps, given = x.shape
    stride = stride_of(weights, name, given * channels)
    window = Window(taps=2, before=1, growth=0 if padding.causal else 1)
    matrix = transposed_kernel_matrix(weights, name, channels, given, stride)
    y = biased(weights, name, build.convolve(x, matrix, window, round_activations=weights.round_activations), channels)
    y = _normed(weights, name, build.view(y, steps * stride, channels))
    if padding.causal:
        return y
    trim = Window(taps=1, before=-stride // 2, growth=-stride - short * stride % 2)
    return build.filter_channels(y, constant(np.ones(channels)), trim)


def upsample_depthwise(weights: Weights, name: str, x: Tensor, stride: int) -> Tensor:
    """Causal. codec.cpp stores the kernel as the diagonal of a full one."""
    (steps, channels), stored = x.shape, weights.find(f"{name}.weight")
    if stored.shape not in ((channels, 1, 2 * stride), (channels, channels, 2 * stride)):
        raise weights.misfit(f"{name}.weight", f"the metadata calls for {(channels, 1, 2 * stride)}")
    full = decoded(stored)
    own = full[np.arange(channels), np.arange(channels) % full.shape[1]]
    if np.count_nonzero(own) != np.count_nonzero(full):
        raise weights.misfit(f"{name}.weight", "it mixes channels, which this layer never does")
    kernel = Derived(stored.name, (own.size,), lambda: own.T.reshape(2, stride, channels)[::-1])
    return build.view(build.filter_channels(x, kernel, Window(taps=2, before=1)), steps * stride, channels)


def group_norm(weights: Weights, name: str, x: Tensor, groups: int, epsilon: float) -> Tensor:
    """Over the whole clip."""
    if x.shape[-1] % groups:
        raise weights.misfit(f"{name}.weight", f"its channels must make {groups} equal groups")
    return scaled(weights, name, build.clip_norm(x, groups, epsilon))


def _normed(weights: Weights, name: str, y: Tensor) -> Tensor:
    return group_norm(weights, f"{name}.norm", y, 1, 1e-5) if f"{name}.norm.weight" in weights else y
