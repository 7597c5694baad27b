"""Projections, norms and feed-forward blocks."""

import math

from ferrule.graph import build
from ferrule.graph.expression import Expression, exp, maximum
from ferrule.graph.nodes import Tensor
from ferrule.layers.kernels import kernel_matrix
from ferrule.layers.weights import Weights


def silu(x: Expression) -> Expression:
    return x / (1.0 + exp(-x))


def elu(x: Expression) -> Expression:
    return maximum(0.0, x) + (exp(-maximum(0.0, -x)) - 1.0)


def gelu(x: Expression) -> Expression:
    """The exact form, with Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7."""
    size = maximum(-x, x)
    t = 1.0 / (1.0 + size * (0.3275911 * 0.5**0.5))
    series = t * 1.061405429 - 1.453152027
    for coefficient in (1.421413741, -0.284496736, 0.254829592):
        series = t * series + coefficient
    return maximum(0.0, x) - size * 0.5 * (t * series) * exp(x * x * -0.5)


def tanh(x: Expression) -> Expression:
    return 2.0 / (1.0 + exp(x * -2.0)) - 1.0


def gelu_tanh(x: Expression) -> Expression:
    return x / (1.0 + exp(x * (1.0 + 0.044715 * x * x) * (-2 * (2 / math.pi) ** 0.5)))


def linear(weights: Weights, name: str, x: Tensor, width: int) -> Tensor:
    """With whatever bias the file has, and the scale that NVFP4 and F8 weights come with."""
    y = build.matmul(x, kernel_matrix(weights, name, width, x.shape[-1]), round_activations=weights.round_activations)
    if f"{name}.scale" in weights:
        y = build.elementwise(Expression.__mul__, y, build.parameter(weights.tensor(f"{name}.scale", 1), width))
    if f"{name}.input_scale" in weights:
        weights.tensor(f"{name}.input_scale", 1)  # for hardware that rounds activations to FP4 or FP8
    return biased(weights, name, y, width)


def biased(weights: Weights, name: str, y: Tensor, width: int) -> Tensor:
    """With the bias, if the file has one, repeated to fill the last axis."""
    if f"{name}.bias" not in weights:
        return y
    return build.add(y, build.parameter(weights.tensor(f"{name}.bias", width), y.shape[-1]))


def scaled(weights: Weights, name: str, x: Tensor) -> Tensor:
    """With a gain for each channel, and any bias."""
    gain = weights.vector(f"{name}.weight", x.shape[-1])
    return biased(weights, name, build.elementwise(Expression.__mul__, x, gain), x.shape[-1])


def layer_norm(weights: Weights, name: str, x: Tensor, epsilon: float) -> Tensor:
    y = build.norm(x, weights.vector(f"{name}.weight", x.shape[-1]), epsilon, centred=True)
    return biased(weights, name, y, x.shape[-1])


def rms_norm(weights: Weights, name: str, x: Tensor, epsilon: float) -> Tensor:
    return build.norm(x, weights.vector(f"{name}.weight", x.shape[-1]), epsilon)


def gated_feed_forward(weights: Weights, x: Tensor, hidden_width: int) -> Tensor:
    gate, up = (linear(weights, name, x, hidden_width) for name in ("ffn_gate", "ffn_up"))
    return linear(weights, "ffn_down", build.elementwise(lambda g, u: silu(g) * u, gate, up), x.shape[-1])
