"""A checkpoint's rotary positions, as GGUF keys and tensors."""

from typing import Any

import numpy as np

from ferrule.base.errors import Error
from ferrule.models.checkpoint import Config, LazyTensor, require, setting


def _parameters(config: Config) -> tuple[str, Config]:
    """The kind of scaling, and its settings. Older checkpoints spread these over several keys."""
    nested = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(nested, dict):
        raise Error(f"config.json must give its rotary settings as an object, not {nested!r}.")
    kind = nested.get("rope_type", nested.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise Error(f"The checkpoint scales positions by {kind!r}. Supported: linear, llama3.")
    for settings in (config, nested):
        require(settings, "partial_rotary_factor", 1)
    return kind, {"rope_theta": config.get("rope_theta"), **nested}


def plain_rope_base(config: Config) -> float:
    """For a model whose positions cannot be scaled."""
    kind, rope = _parameters(config)
    require({"rope_type": kind}, "rope_type", "default")
    return setting(rope, "rope_theta", float, 10000.0)


def rope_settings(config: Config, width: int) -> dict[str, Any]:
    kind, rope = _parameters(config)
    keys = {"rope.dimension_count": width, "rope.freq_base": setting(rope, "rope_theta", float, 10000.0)}
    if kind == "linear":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": setting(rope, "factor", float)}
    return keys


def rope_tensors(config: Config, width: int) -> dict[str, LazyTensor]:
    """Llama 3 slows the pairs that turn less than once or so over its first context, and blends those near them."""
    kind, rope = _parameters(config)
    if kind != "llama3":
        return {}
    frequencies = setting(rope, "rope_theta", float, 10000.0) ** -(np.arange(0, width, 2) / width)
    turns = setting(rope, "original_max_position_embeddings", int) * frequencies / (2 * np.pi)
    bounds = [setting(rope, f"{side}_freq_factor", float) for side in ("low", "high")]
    speed = np.interp(turns, bounds, [1 / setting(rope, "factor", float), 1])
    return {"rope_freqs.weight": LazyTensor.of((1 / speed).astype(np.float32))}


def interleave_pairs(tensor: LazyTensor, head_width: int) -> LazyTensor:
    """Reorder each head's rows so that the two of a rotary pair, half a head apart, become neighbours."""
    if tensor.shape[0] % head_width or head_width % 2:
        raise Error(f"A projection of {tensor.shape[0]} rows is not made of rotary heads of {head_width}.")
    return tensor.take(np.arange(tensor.shape[0]).reshape(-1, 2, head_width // 2).swapaxes(1, 2).ravel())
