"""The transformers inside codecs, over rows of one step."""

from collections.abc import Callable
from dataclasses import dataclass

from ferrule.graph import build
from ferrule.graph.expression import Expression
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Rope
from ferrule.layers.activations import gelu
from ferrule.layers.attention import WIDEST_HEAD
from ferrule.layers.basic import layer_norm, linear, projections, scaled
from ferrule.layers.rotary import plain_frequencies
from ferrule.layers.weights import Weights


@dataclass(frozen=True)
class Attending:
    heads: int
    window: int | None = None  # with none, a position sees its whole clip, in both directions
    rope_base: float | None = None
    interleaved: bool = False

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        width = x.size
        head_width, rest = divmod(width, self.heads)
        if rest or head_width % 2 or head_width > WIDEST_HEAD:
            expectation = f"{self.heads} heads must each get an even number of channels, at most {WIDEST_HEAD}"
            raise weights.misfit("out.weight", expectation)

        projected = projections(weights, x, "qkv", dict.fromkeys("qkv", width))
        q, k, v = (build.view(each, self.heads, head_width) for each in projected)
        if self.rope_base:
            rope = Rope(tuple(plain_frequencies(self.rope_base, head_width).tolist()), self.interleaved)
            q, k = build.rope(q, rope), build.rope(k, rope)
        mixed = build.attention(q, build.cached(k, v, self.window, "F32", causal=bool(self.window)), head_width**-0.5)
        return linear(weights, "out", build.view(mixed, 1, width), width)


def feed_forward(weights: Weights, x: Tensor, activation: Callable[[Expression], Expression]) -> Tensor:
    hidden = linear(weights, "up", x, weights.count("up.weight", x.shape[-1]))
    return linear(weights, "down", build.elementwise(activation, hidden), x.shape[-1])


def transformer(
    weights: Weights,
    x: Tensor,
    attend: Attending,
    epsilon: float = 1e-5,
    activation: Callable[[Expression], Expression] = gelu,
    norm: Callable[[Weights, str, Tensor, float], Tensor] = layer_norm,
    *,
    layers: int,
) -> Tensor:
    """Each branch is normed before, and scaled after if the file has a scale for it."""

    def joined(block: Weights, name: str, x: Tensor, branch: Tensor) -> Tensor:
        return build.add(x, scaled(block, name, branch) if f"{name}.weight" in block else branch)

    for index in range(layers):
        block = weights.within(f"{index}")
        x = joined(block, "scale1", x, attend(block, norm(block, "norm1", x, epsilon)))
        x = joined(block, "scale2", x, feed_forward(block, norm(block, "norm2", x, epsilon), activation))
    return x
