"""Phi-3 to Phi-4, whose projections are joined."""

from functools import partial
from typing import Any

from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.attention import self_attention
from ferrule.layers.rotary import rotary
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import decoder
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config
from ferrule.models.family import LanguageFamily
from ferrule.models.settings_import import decoder_settings, window_settings
from ferrule.models.tensor_import import DECODER_NAMES, in_layers


def forward(settings: ModelSettings, weights: Weights) -> Tensor:
    attend = partial(self_attention, rope=rotary(settings, weights))
    return decoder(settings, weights, attend, feed_forward.gated_in_one)


def checkpoint_settings(config: Config) -> dict[str, Any]:
    return decoder_settings(config) | window_settings(config)


_NAMES = {**DECODER_NAMES, **in_layers({"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"})}
FAMILY = LanguageFamily("phi3", forward, {"phi3": {"rms_norm_eps": 1e-5}}, checkpoint_settings, _NAMES)
