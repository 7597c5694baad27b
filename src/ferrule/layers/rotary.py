"""Rotary positions, and the ways of stretching them over a longer context."""

import math

import numpy as np
from numpy.typing import NDArray

from ferrule.graph.ops import Rope
from ferrule.layers.attention import head_width
from ferrule.layers.settings import ModelSettings
from ferrule.layers.weights import Weights


def plain_frequencies(base: float, width: int) -> NDArray[np.float64]:
    return base ** -(np.arange(0, width, 2) / width)


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def rotary(settings: ModelSettings, weights: Weights, *, interleaved: bool = False, truncate: bool = True) -> Rope:
    """`truncate` is YaRN's setting, for files that do not state it."""
    width, base = _width(settings, ""), settings.number("rope.freq_base", 10000.0)
    frequencies, gain = plain_frequencies(base, width), settings.number("rope.scaling.attn_factor", 1.0)
    original = settings.value("rope.scaling.original_context_length", int, 0) or settings.count(
        "context_length", settings.context, most=1 << 32
    )
    stated = (name for name in ("rope.scaling.factor", "rope.scale_linear") if settings.value(name, float, 0))
    factor = next(map(settings.number, stated), 1.0)  # some files write 0 for none
    settings.require("rope.scaling.alpha", 0.0)
    match settings.word("rope.scaling.type", "linear"):
        case "linear":
            frequencies /= factor
        case "yarn":
            frequencies *= _yarn_speeds(settings, base, width, original, factor, truncate)
            usual = yarn_gain(factor) / yarn_gain(
                factor, abs(settings.value("rope.scaling.yarn_log_multiplier", float, 0))
            )
            gain *= settings.number("rope.scaling.yarn_attn_factor", usual)
        case "none" | "longrope":
            pass
        case other:
            raise settings.refuse(f"its positions are scaled by {other!r}. Supported: linear, yarn, longrope")
    if not math.isfinite(growth := settings.value("attention.temperature_scale", float, 0.0)) or original < 1:
        raise settings.refuse("its original context must be above 0, and its temperature scale finite")

    def divided(name: str) -> tuple[float, ...]:
        return tuple((frequencies / (weights.values(name, width // 2) if name in weights else 1)).tolist())

    if "rope_factors_long.weight" not in weights:
        return Rope(divided("rope_freqs.weight"), interleaved, gain, growth, original)
    short, long = divided("rope_factors_short.weight"), divided("rope_factors_long.weight")
    return Rope(short, interleaved, gain, growth, original, long, original)


def local_rotary(settings: ModelSettings) -> Rope:
    """For layers with a window, in models that stretch only the others."""
    frequencies = plain_frequencies(settings.number("rope.freq_base_swa", 10000.0), _width(settings, "_swa"))
    return Rope(tuple(frequencies.tolist()), interleaved=False)


def _width(settings: ModelSettings, suffix: str) -> int:
    most = head_width(settings, "key", suffix)
    name = f"rope.dimension_count{suffix}"
    if (width := settings.count(name if name in settings else "rope.dimension_count", most, most=most)) % 2:
        raise settings.refuse(f"rotary positions turn pairs, and their width is {width}")
    return width


def _yarn_speeds(
    settings: ModelSettings, base: float, width: int, original: int, factor: float, truncate: bool
) -> NDArray[np.float64]:
    """Pairs that turn many times over the original context keep their speed, and the slow ones are stretched."""
    settings.require("rope.scaling.yarn_ext_factor", 1.0)
    if base <= 1 or original < 1:
        raise settings.refuse("YaRN needs a base above 1 and an original context")
    turns = settings.number("rope.scaling.yarn_beta_fast", 32.0), settings.number("rope.scaling.yarn_beta_slow", 1.0)
    fast, slow = (width / 2 * math.log(original / (math.tau * each), base) for each in turns)
    if settings.flag("rope.scaling.yarn_truncate", truncate):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, width - 1)
    stretched = np.clip((np.arange(width // 2) - fast) / (slow - fast or 1e-3), 0, 1)
    return 1 - stretched + stretched / factor
