"""A checkpoint's rotary positions, as GGUF keys and tensors."""

import math
from typing import Any

import numpy as np

from ferrule.base.errors import Error
from ferrule.layers.rotary import plain_frequencies, yarn_gain
from ferrule.models.checkpoint import Config, require, setting
from ferrule.models.lazy import LazyTensor, Tensors

# For text within the trained context, these are the same as no scaling.
_ALIASES = {"dynamic": "default", "mrope": "default", "su": "longrope"}
_KINDS = "default", "linear", "llama3", "yarn", "longrope", "proportional"
_ORIGINAL = "original_max_position_embeddings"


def _parameters(config: Config, layers: str = "full_attention") -> tuple[str, Config]:
    """The kind of scaling, and its settings. Older checkpoints spread these over several keys."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if isinstance(nested, dict) and "full_attention" in nested:
        nested = nested.get(layers) or {}
    elif layers != "full_attention":
        nested = {}
    if not isinstance(nested, dict):
        raise Error(f"config.json must give its rotary settings as an object, not {nested!r}.")
    kind = str(nested.get("rope_type", nested.get("type", "default")))
    if (kind := _ALIASES.get(kind, kind)) not in _KINDS:
        raise Error(f"The checkpoint scales positions by {kind!r}. Supported: {', '.join(_KINDS)}.")
    base = config.get("rope_theta" if layers == "full_attention" else "rope_local_base_freq")
    rope = {"rope_theta": base, "partial_rotary_factor": config.get("partial_rotary_factor"), **nested}
    return kind, rope | {
        _ORIGINAL: config.get(_ORIGINAL) or nested.get(_ORIGINAL) or config.get("max_position_embeddings")
    }


def plain_rope_base(config: Config, layers: str = "full_attention") -> float:
    """For a model, or those of its layers, whose positions cannot be scaled."""
    kind, rope = _parameters(config, layers)
    require({"rope_type": kind}, "rope_type", "default")
    require(rope, "partial_rotary_factor", 1)
    return setting(rope, "rope_theta", float, 10000.0)


def rope_settings(config: Config, head_width: int) -> dict[str, Any]:
    kind, rope = _parameters(config)
    width = head_width if kind == "proportional" else int(head_width * setting(rope, "partial_rotary_factor", float, 1))
    keys = {"rope.dimension_count": width, "rope.freq_base": setting(rope, "rope_theta", float, 10000.0)}
    if kind == "linear":
        return keys | {"rope.scaling.type": "linear", "rope.scaling.factor": setting(rope, "factor", float)}
    if kind not in ("yarn", "longrope"):
        return keys
    keys["rope.scaling.original_context_length"] = original = setting(rope, _ORIGINAL, int)
    factor = setting(rope, "factor", float, setting(config, "max_position_embeddings", int, original) / original)
    if kind == "longrope":
        usual = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
        return keys | {"rope.scaling.attn_factor": setting(rope, "attention_factor", float, usual)}
    usual = yarn_gain(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        usual = yarn_gain(factor, setting(rope, "mscale", float)) / yarn_gain(
            factor, setting(rope, "mscale_all_dim", float)
        )
    if rope.get("llama_4_scaling_beta"):
        keys["attention.temperature_scale"] = setting(rope, "llama_4_scaling_beta", float)
    return keys | {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.attn_factor": setting(rope, "attention_factor", float, usual) / yarn_gain(factor),
        "rope.scaling.yarn_beta_fast": setting(rope, "beta_fast", float, 32),
        "rope.scaling.yarn_beta_slow": setting(rope, "beta_slow", float, 1),
        "rope.scaling.yarn_truncate": bool(rope.get("truncate", True)),
    }


def rope_tensors(config: Config, width: int) -> Tensors:
    """What each pair's frequency is divided by."""
    (kind, rope), divisors = _parameters(config), dict[str, Any]()
    if kind == "llama3":  # it slows the pairs that turn less than once or so over its first context
        turns = (
            setting(rope, _ORIGINAL, int) * plain_frequencies(setting(rope, "rope_theta", float, 1e4), width) / math.tau
        )
        bounds = [setting(rope, f"{side}_freq_factor", float) for side in ("low", "high")]
        divisors["rope_freqs"] = 1 / np.interp(turns, bounds, [1 / setting(rope, "factor", float), 1])
    elif kind == "proportional":  # the slowest pairs stand still
        turning = np.arange(width // 2) < setting(rope, "partial_rotary_factor", float, 1) * width // 2
        divisors["rope_freqs"] = np.where(turning, setting(rope, "factor", float, 1), 1e30)
    elif kind == "longrope":
        for side in ("short", "long"):
            if not isinstance(listed := rope.get(key := f"{side}_factor"), list):
                raise Error(f"config.json must give {key} as a list of numbers, not {listed!r}.")
            divisors[f"rope_factors_{side}"] = [setting({key: each}, key, float) for each in listed]
    return {f"{name}.weight": LazyTensor.of(np.array(values, np.float32)) for name, values in divisors.items()}
