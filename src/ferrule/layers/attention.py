"""Causal self-attention with rotary positions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers.basic import linear
from ferrule.layers.weights import Settings, Weights

WIDEST_HEAD = 1024


@dataclass(frozen=True)
class Heads:
    count: int
    cache_count: int
    key_width: int
    value_width: int

    @staticmethod
    def of(settings: Settings) -> Heads:
        settings.require("attention.causal", True)
        settings.require("attention.max_alibi_bias", 0.0)
        count = settings.count("attention.head_count", most=512)
        cache_count = settings.count("attention.head_count_kv", count)
        if count % cache_count:
            raise settings.refuse(f"its {count} heads cannot share {cache_count} key heads evenly")
        usual = settings.count("embedding_length") // count
        widths = (settings.count(f"attention.{name}_length", usual, most=WIDEST_HEAD) for name in ("key", "value"))
        return Heads(count, cache_count, *widths)


def plain_frequencies(base: float, width: int) -> NDArray[np.float64]:
    return base ** -(np.arange(0, width, 2) / width)


def rope_frequencies(settings: Settings, weights: Weights, heads: Heads) -> list[float]:
    """Radians a position, for each pair of a head."""
    width = settings.count("rope.dimension_count", heads.key_width, most=heads.key_width)
    if width % 2:
        raise settings.refuse(f"rotary positions turn pairs, and their width is {width}")
    frequencies = plain_frequencies(settings.number("rope.freq_base", 10000.0), width)
    scaling = settings.word("rope.scaling.type", "linear")
    if scaling not in ("linear", "none"):
        raise settings.refuse(f"its positions are scaled by {scaling!r}, and only linear scaling is supported")
    settings.require("rope.scaling.attn_factor", 1.0)
    settings.require("rope.scaling.alpha", 0.0)
    for name in ("rope.scaling.factor", "rope.scale_linear"):
        if scaling == "linear" and settings.file.value(settings.key(name), float, 0):  # some files write 0 for none
            frequencies /= settings.number(name)
            break
    if "rope_freqs.weight" in weights:
        frequencies /= weights.values("rope_freqs.weight", width // 2)
    return frequencies.tolist()


def self_attention(weights: Weights, x: Tensor, heads: Heads, frequencies: list[float], *, interleaved: bool) -> Tensor:
    def project(name: str, count: int, width: int) -> Tensor:
        return build.view(linear(weights, name, x, count * width), count, width)

    q = build.rope(project("attn_q", heads.count, heads.key_width), frequencies, interleaved=interleaved)
    k = build.rope(project("attn_k", heads.cache_count, heads.key_width), frequencies, interleaved=interleaved)
    v = project("attn_v", heads.cache_count, heads.value_width)
    mixed = build.attention(q, k, v, scale=heads.key_width**-0.5)
    return linear(weights, "attn_output", build.view(mixed, mixed.size), x.shape[-1])
