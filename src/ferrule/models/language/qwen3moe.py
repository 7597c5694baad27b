"""Qwen3 with experts."""

from functools import partial
from typing import Any

from ferrule.layers import feed_forward
from ferrule.models.checkpoint import Config, require
from ferrule.models.family import LanguageFamily
from ferrule.models.language import qwen2, qwen3
from ferrule.models.settings_import import (
    decoder_settings,
    expert_settings,
    window_settings,
)
from ferrule.models.tensor_import import DECODER_NAMES, expert_names


def checkpoint_settings(config: Config) -> dict[str, Any]:
    require(config, "decoder_sparse_step", 1)
    require(config, "mlp_only_layers", [])
    return decoder_settings(config) | window_settings(config) | expert_settings(config)


FAMILY = LanguageFamily(
    "qwen3moe",
    partial(qwen3.forward, block=feed_forward.experts),
    {"qwen3_moe": qwen2.DEFAULTS | {"norm_topk_prob": False}},
    checkpoint_settings,
    {**DECODER_NAMES, **expert_names("mlp.experts")},
    other_architectures=("qwen3vlmoe",),
)
