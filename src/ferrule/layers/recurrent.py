"""Recurrent layers, under PyTorch's names."""

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers.kernels import as_matrix
from ferrule.layers.weights import Weights


def lstm(weights: Weights, x: Tensor) -> Tensor:
    shape = 4 * x.shape[-1], x.shape[-1]
    for layer in weights.layers("weight_ih_l{}"):
        given, own = (as_matrix(weights, f"weight_{n}_l{layer}", shape, shape, lambda k: k) for n in ("ih", "hh"))
        biases = (weights.vector(f"bias_{name}_l{layer}", shape[0]) for name in ("ih", "hh"))
        product = build.matmul(x, given, round_activations=weights.round_activations)
        x = build.lstm(build.elementwise(lambda y, first, second: y + first + second, product, *biases), own)
    return x
