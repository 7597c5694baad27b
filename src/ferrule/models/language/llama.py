"""Llama 1 to 3, and the models that share its shape, such as Mistral, SmolLM2 and, with experts, Mixtral."""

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
from ferrule.models.settings_import import decoder_settings, expert_settings, window_settings
from ferrule.models.tensor_import import DECODER_NAMES, expert_names, in_layers, interleave_pairs


def forward(settings: ModelSettings, weights: Weights) -> Tensor:
    attend = partial(self_attention, rope=rotary(settings, weights, interleaved=True))
    has_experts = settings.value("expert_count", int, 0) > 0
    return decoder(settings, weights, attend, feed_forward.experts if has_experts else feed_forward.gated)


def checkpoint_settings(config: Config) -> dict[str, Any]:
    keys = decoder_settings(config) | (window_settings(config) if config["model_type"] != "llama" else {})
    return keys | (expert_settings(config) if config["model_type"] == "mixtral" else {})


_NAMES = {
    **DECODER_NAMES,
    **in_layers({"block_sparse_moe.gate": "ffn_gate_inp"}),
    **expert_names("block_sparse_moe.experts", "w1", "w3", "w2"),
    **expert_names("mlp.experts"),
}
_MODEL_TYPES: dict[str, Config] = {
    "llama": {},
    "mistral": {"sliding_window": 4096},
    "ministral": {"sliding_window": 4096},
    "mixtral": {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
}
FAMILY = LanguageFamily("llama", forward, _MODEL_TYPES, checkpoint_settings, _NAMES, interleave_pairs)
