"""Qwen3.5 with experts, one of which serves every token."""

from functools import partial
from typing import Any

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.settings import ModelSettings
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, setting
from ferrule.models.family import LanguageFamily
from ferrule.models.language import qwen35
from ferrule.models.settings_import import expert_settings
from ferrule.models.tensor_import import expert_names, in_layers


def _experts(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
    return build.add(feed_forward.experts(settings, weights, x), feed_forward.shared_expert(settings, weights, x))


def checkpoint_settings(config: Config) -> dict[str, Any]:
    shared = {"expert_shared_feed_forward_length": setting(config, "shared_expert_intermediate_size", int)}
    return qwen35.checkpoint_settings(config) | expert_settings(config) | shared


_SHARED = {f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}
FAMILY = LanguageFamily(
    "qwen35moe",
    partial(qwen35.forward, block=_experts),
    {"qwen3_5_moe_text": qwen35.DEFAULTS},
    checkpoint_settings,
    {
        **qwen35.FAMILY.names,
        **expert_names("mlp.experts"),
        **in_layers(_SHARED | {"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}),
    },
    qwen35.arrange,
)
