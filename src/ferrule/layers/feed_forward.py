"""Feed-forward blocks: plain, gated, and mixtures of experts."""

from collections.abc import Callable

from ferrule.graph import build
from ferrule.graph.expression import Expression
from ferrule.graph.nodes import Tensor
from ferrule.layers.activations import gelu_tanh, sigmoid, silu
from ferrule.layers.basic import adapted, linear, linear_parts, projections
from ferrule.layers.derived import constant
from ferrule.layers.settings import ModelSettings
from ferrule.layers.weights import Weights

Gating = Callable[[Expression, Expression], Expression]  # gate, up -> the hidden values
_MOST_EXPERTS, _MOST_CHOSEN = 4096, 64


def swiglu(gate: Expression, up: Expression) -> Expression:
    return silu(gate) * up


def geglu(gate: Expression, up: Expression) -> Expression:
    return gelu_tanh(gate) * up


def plain(
    settings: ModelSettings, weights: Weights, x: Tensor, activation: Callable[[Expression], Expression]
) -> Tensor:
    hidden = linear(weights, "ffn_up", x, settings.count("feed_forward_length"))
    return linear(weights, "ffn_down", build.elementwise(activation, hidden), settings.width)


def gated(settings: ModelSettings, weights: Weights, x: Tensor, gating: Gating = swiglu) -> Tensor:
    return _gated(weights, "", x, settings.count("feed_forward_length"), gating)


def gated_in_one(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
    """For files whose `ffn_up` holds the gate's rows first."""
    gate, up = linear_parts(weights, "ffn_up", x, [settings.count("feed_forward_length")] * 2)
    return linear(weights, "ffn_down", build.elementwise(swiglu, gate, up), settings.width)


def expert_count(settings: ModelSettings) -> int:
    return settings.count("expert_count", most=_MOST_EXPERTS)


def experts(
    settings: ModelSettings, weights: Weights, x: Tensor, gating: Gating = swiglu, scores: Tensor | None = None
) -> Tensor:
    """The best-scored experts' results, weighted by the softmax of those scores."""
    for name, neutral in (("expert_weights_norm", True), ("expert_gating_func", 1)):
        settings.require(name, neutral)
    if settings.value("expert_weights_scale", float, 1) not in (0, 1):
        raise settings.refuse("it scales its experts' shares, which is not supported")
    count = expert_count(settings)
    scores = scores or linear(weights, "ffn_gate_inp", x, count)
    chosen = build.top_k(scores, settings.count("expert_used_count", most=min(count, _MOST_CHOSEN)))
    own = "expert_feed_forward_length" in settings
    width = settings.count("expert_feed_forward_length" if own else "feed_forward_length")
    return build.mix(_gated(weights, "_exps", x, width, gating, chosen), chosen)


def shared_expert(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
    """One that every token goes through, with a gate of its own."""
    y = _gated(weights, "_shexp", x, settings.count("expert_shared_feed_forward_length"), swiglu)
    name = "ffn_gate_inp_shexp.weight"
    row = weights.values(name, *(1, x.size)[-len(weights.find(name).shape) :]).reshape(1, -1)
    gate = adapted(weights, "ffn_gate_inp_shexp", x, build.matmul(x, constant(row), round_activations=False), 1)
    return build.elementwise(Expression.__mul__, y, build.elementwise(sigmoid, gate))


def _gated(
    weights: Weights, suffix: str, x: Tensor, width: int, gating: Gating, chosen: Tensor | None = None
) -> Tensor:
    widths = {f"ffn_gate{suffix}": width, f"ffn_up{suffix}": width}
    hidden = build.elementwise(gating, *projections(weights, x, f"ffn_gate_up{suffix}", widths, chosen))
    return linear(weights, f"ffn_down{suffix}", hidden, x.size, chosen)
