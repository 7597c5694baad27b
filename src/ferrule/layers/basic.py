"""Projections, norms and feed-forward blocks."""

from ferrule.graph import build
from ferrule.graph.expression import Expression, exp
from ferrule.graph.nodes import Tensor
from ferrule.layers.weights import Weights


def silu(x: Expression) -> Expression:
    return x / (1.0 + exp(-x))


def linear(weights: Weights, name: str, x: Tensor, width: int) -> Tensor:
    """With whatever bias the file has, and the scale that NVFP4 and F8 weights come with."""
    matrix = weights.tensor(f"{name}.weight", width, x.shape[-1])
    y = build.matmul(x, matrix, round_activations=weights.round_activations)
    if f"{name}.scale" in weights:
        y = build.elementwise(Expression.__mul__, y, build.parameter(weights.tensor(f"{name}.scale", 1), width))
    if f"{name}.input_scale" in weights:
        weights.tensor(
            f"{name}.input_scale", 1
        )  # for hardware that rounds activations to FP4 or FP8, as none here does
    return build.add(y, weights.vector(f"{name}.bias", width)) if f"{name}.bias" in weights else y


def rms_norm(weights: Weights, name: str, x: Tensor, epsilon: float) -> Tensor:
    return build.rms_norm(x, weights.vector(f"{name}.weight", x.shape[-1]), epsilon)


def gated_feed_forward(weights: Weights, x: Tensor, hidden_width: int) -> Tensor:
    gate, up = (linear(weights, name, x, hidden_width) for name in ("ffn_gate", "ffn_up"))
    return linear(weights, "ffn_down", build.elementwise(lambda g, u: silu(g) * u, gate, up), x.shape[-1])
