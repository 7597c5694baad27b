"""The GGUF keys that most checkpoints' config.json give alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.layers.settings import MOST_LAYERS
from ferrule.models.checkpoint import Config, require, setting
from ferrule.models.rope_import import rope_settings


def layer_count(config: Config) -> int:
    if (count := setting(config, "num_hidden_layers", int)) > MOST_LAYERS:
        raise Error(f"config.json gives {count:,} layers, and the limit is {MOST_LAYERS:,}.")
    return count


def size_settings(config: Config) -> dict[str, Any]:
    heads, width = setting(config, "num_attention_heads", int), setting(config, "hidden_size", int)
    head_width = setting(config, "head_dim", int, width // heads)
    return {
        "block_count": layer_count(config),
        "context_length": setting(config, "max_position_embeddings", int, 2048),
        "embedding_length": width,
        "feed_forward_length": setting(config, "intermediate_size", int, config.get("moe_intermediate_size")),
        "attention.head_count": heads,
        "attention.head_count_kv": setting(config, "num_key_value_heads", int, heads),
        "attention.key_length": head_width,
        "attention.value_length": head_width,
    }


def decoder_settings(config: Config) -> dict[str, Any]:
    require(config, "hidden_act", "silu", "swish")
    require(config, "is_causal", True)
    sizes, epsilon = size_settings(config), setting(config, "rms_norm_eps", float, 1e-6)
    return sizes | {"attention.layer_norm_rms_epsilon": epsilon} | rope_settings(config, sizes["attention.key_length"])


def layers_of_type(config: Config, kind: str, usual: Sequence[bool]) -> NDArray[np.bool_]:
    """Which layers `layer_types` calls `kind`, where the others attend in full. Older checkpoints lack that list."""
    if (types := config.get("layer_types")) is None:
        return np.array(usual, bool)
    if not isinstance(types, list) or len(types) != len(usual) or any(t not in (kind, "full_attention") for t in types):
        raise Error(f"config.json must give layer_types as {kind} or full_attention for each of {len(usual)} layers.")
    return np.array(types) == kind


def all_but_every(config: Config, period: int) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(layer_count(config))]


def window_settings(config: Config, usual: Sequence[bool] | None = None) -> dict[str, Any]:
    """`usual` says which layers have the window if the checkpoint does not; by default, all."""
    sliding = layers_of_type(config, "sliding_attention", usual or [True] * layer_count(config))
    if not config.get("sliding_window") or not config.get("use_sliding_window", True):
        return {}
    return {
        "attention.sliding_window": setting(config, "sliding_window", int),
        "attention.sliding_window_pattern": sliding,
    }


def expert_settings(config: Config) -> dict[str, Any]:
    require(config, "norm_topk_prob", True)
    return {
        "expert_count": setting(config, "num_experts", int, config.get("num_local_experts")),
        "expert_used_count": setting(config, "num_experts_per_tok", int, config.get("top_k_experts")),
        "expert_feed_forward_length": setting(config, "moe_intermediate_size", int, config.get("intermediate_size")),
    }
