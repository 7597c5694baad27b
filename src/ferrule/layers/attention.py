"""Self-attention."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Rope
from ferrule.layers.basic import linear, projections, rms_norm
from ferrule.layers.settings import ModelSettings
from ferrule.layers.weights import Weights

WIDEST_HEAD = 1024


def head_width(settings: ModelSettings, of: str, suffix: str = "") -> int:
    """`of` is "key" or "value". Layers with a window may have widths of their own, under the suffix "_swa"."""
    name = f"attention.{of}_length"
    usual = settings.width // settings.count("attention.head_count", most=512)
    return settings.count(name + suffix if name + suffix in settings else name, usual, most=WIDEST_HEAD)


@dataclass(frozen=True)
class Heads:
    count: int
    cache_count: int
    key_width: int
    value_width: int

    @staticmethod
    def of(settings: ModelSettings, suffix: str = "") -> Heads:
        for name in ("attention.max_alibi_bias", "attention.clamp_kqv", "attn_logit_softcapping"):
            settings.require(name, 0.0)
        count = settings.count("attention.head_count", most=512)
        cache_count = settings.count("attention.head_count_kv", count)
        if count % cache_count:
            raise settings.refuse(f"its {count} heads cannot share {cache_count} key heads evenly")
        return Heads(count, cache_count, head_width(settings, "key", suffix), head_width(settings, "value", suffix))

    def project(self, weights: Weights, x: Tensor, parts: str = "qkv") -> list[Tensor]:
        """Any of q, k and v, each [heads, width]. A capital Q has a gate after each head's query."""
        shapes = {
            "q": (self.count, self.key_width),
            "Q": (self.count, 2 * self.key_width),
            "k": (self.cache_count, self.key_width),
            "v": (self.cache_count, self.value_width),
        }
        widths = {f"attn_{part.lower()}": shapes[part][0] * shapes[part][1] for part in parts}
        projected = projections(weights, x, "attn_qkv", widths)
        return [build.view(each, *shapes[part]) for part, each in zip(parts, projected, strict=True)]


def slides(settings: ModelSettings, period: int = 0) -> bool:
    """Whether this layer has a window. `period` is the family's usual distance between layers that have none."""
    has_window = settings.value("attention.sliding_window", int, 0) != 0
    return has_window and settings.marked("attention.sliding_window_pattern", period)


def window_of(settings: ModelSettings, period: int = 0, *, causal: bool = True) -> int | None:
    if not slides(settings, period):
        return None
    window = settings.count("attention.sliding_window", most=1 << 32)
    if not causal:  # the file counts both sides
        return window // 2 + 1
    return window if window < settings.context else None


def positioned(
    settings: ModelSettings, weights: Weights, part: str, x: Tensor, rope: Rope | None, *, normed: bool
) -> Tensor:
    """Queries or keys, as `part` says."""
    if normed:
        x = rms_norm(weights, f"attn_{part}_norm", x, settings.epsilon)
    return build.rope(x, rope if part == "q" else replace(rope, growth=0)) if rope else x


def cached(weights: Weights, k: Tensor, v: Tensor, window: int | None = None, *, causal: bool = True) -> Tensor:
    """In F16, unless the layer's weights are F32, or the cache lasts for only one step."""
    exact = not causal or weights.find("attn_output.weight").type.name == "F32"
    return build.cached(k, v, window, "F32" if exact else "F16", causal=causal)


def merged(settings: ModelSettings, weights: Weights, mixed: Tensor) -> Tensor:
    return linear(weights, "attn_output", build.view(mixed, mixed.size), settings.width)


def self_attention(
    settings: ModelSettings,
    weights: Weights,
    x: Tensor,
    rope: Rope | None = None,
    *,
    head_norms: bool = False,
    window_period: int = 0,
    scale: float | None = None,
    sinks: bool = False,
    causal: bool = True,
) -> Tensor:
    settings.require("attention.causal", causal)
    heads = Heads.of(settings)
    q, k, v = heads.project(weights, x)
    q, k = (positioned(settings, weights, *each, rope, normed=head_norms) for each in (("q", q), ("k", k)))
    written = cached(weights, k, v, window_of(settings, window_period, causal=causal), causal=causal)
    scale = settings.number("attention.scale", scale or heads.key_width**-0.5)
    mixed = build.attention(q, written, scale, weights.vector("attn_sinks.weight", heads.count) if sinks else None)
    return merged(settings, weights, mixed)
