"""Qwen 1.5 to 2.5."""

from functools import partial
from typing import Any

from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.attention import self_attention
from ferrule.layers.rotary import rotary
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import decoder
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, setting
from ferrule.models.family import LanguageFamily
from ferrule.models.settings_import import decoder_settings, layer_count, window_settings
from ferrule.models.tensor_import import DECODER_NAMES

DEFAULTS = {"use_sliding_window": False}


def forward(settings: ModelSettings, weights: Weights) -> Tensor:
    return decoder(settings, weights, partial(self_attention, rope=rotary(settings, weights)), feed_forward.gated)


def checkpoint_settings(config: Config) -> dict[str, Any]:
    first_sliding = setting(config, "max_window_layers", int, 28) if config.get("max_window_layers") != 0 else 0
    return decoder_settings(config) | window_settings(config, [i >= first_sliding for i in range(layer_count(config))])


_MODEL_TYPES = dict.fromkeys(("qwen2", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), DEFAULTS)
FAMILY = LanguageFamily(
    "qwen2", forward, _MODEL_TYPES, checkpoint_settings, DECODER_NAMES, other_architectures=("qwen2vl",)
)
