"""SmolLM3: Llama's shape, with no positions in every fourth layer."""

from typing import Any

import numpy as np

from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.attention import self_attention
from ferrule.layers.rotary import rotary
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import decoder
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, setting
from ferrule.models.family import LanguageFamily
from ferrule.models.settings_import import all_but_every, decoder_settings, window_settings
from ferrule.models.tensor_import import DECODER_NAMES, interleave_pairs


def forward(settings: ModelSettings, weights: Weights) -> Tensor:
    rope = rotary(settings, weights, interleaved=True)

    def attend(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
        return self_attention(settings, weights, x, rope if settings.marked("attention.rope_pattern", 4) else None)

    return decoder(settings, weights, attend, feed_forward.gated)


def checkpoint_settings(config: Config) -> dict[str, Any]:
    turning = config.get("no_rope_layers") or all_but_every(config, setting(config, "no_rope_layer_interval", int, 4))
    pattern = np.array(turning, bool)  # despite its name, that list has 1 for a layer with positions
    return decoder_settings(config) | window_settings(config, (~pattern).tolist()) | {"attention.rope_pattern": pattern}


_DEFAULTS = {"rope_theta": 2e6, "tie_word_embeddings": True, "use_sliding_window": False}
FAMILY = LanguageFamily(
    "smollm3", forward, {"smollm3": _DEFAULTS}, checkpoint_settings, DECODER_NAMES, interleave_pairs
)
