"""A language model's layers, one after another."""

from collections.abc import Callable

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers.basic import layer_norm, rms_norm
from ferrule.layers.derived import constant
from ferrule.layers.settings import ModelSettings
from ferrule.layers.vocabulary import embed, positions, segments
from ferrule.layers.weights import Weights

# It is given the settings and the weights of one layer.
Block = Callable[[ModelSettings, Weights, Tensor], Tensor]


def stack(settings: ModelSettings, weights: Weights, x: Tensor, layer: Block) -> Tensor:
    for index in range(settings.layers):
        x = layer(settings.at(index), weights.within(f"blk.{index}"), x)
        if (direction := weights.adapters.directions.get(index)) is not None:
            x = build.add(x, build.parameter(constant(direction), x.size))
    weights.ignore(*(f"blk.{index}." for index in range(settings.layers, settings.stored_layers)))
    return x


def decoder(
    settings: ModelSettings,
    weights: Weights,
    mixer: Block,
    feed_forward: Block,
    *,
    x: Tensor | None = None,
    norm: Callable[[Weights, str, Tensor, float], Tensor] = rms_norm,
    second_norm: str = "ffn_norm",
    last_norm: str = "output_norm",
) -> Tensor:
    """The usual shape: each block reads a normed copy of the stream, and adds to it. `x` defaults to the tokens."""

    def layer(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
        for name, block in (("attn_norm", mixer), (second_norm, feed_forward)):
            x = build.add(x, block(settings, weights, norm(weights, name, x, settings.epsilon)))
        return x

    return norm(weights, last_norm, stack(settings, weights, x or embed(settings, weights), layer), settings.epsilon)


def encoder(
    settings: ModelSettings, weights: Weights, mixer: Block, feed_forward: Block, *, learned_positions: bool
) -> Tensor:
    """BERT's shape: the stream itself is normed, after each block."""

    def layer(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
        for name, block in (("attn_output_norm", mixer), ("layer_output_norm", feed_forward)):
            x = layer_norm(weights, name, build.add(x, block(settings, weights, x)), settings.epsilon)
        return x

    x = build.add(embed(settings, weights), segments(settings, weights))
    x = build.add(x, positions(settings, weights)) if learned_positions else x
    return stack(settings, weights, layer_norm(weights, "token_embd_norm", x, settings.epsilon), layer)
