"""Gemma 3. Most layers have a window, and each block's result is normed too."""

from functools import partial
from typing import Any

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.attention import Heads, self_attention, slides
from ferrule.layers.basic import rms_norm, times
from ferrule.layers.rotary import local_rotary, rotary
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import Block, stack
from ferrule.layers.vocabulary import embed
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require, setting
from ferrule.models.family import LanguageFamily
from ferrule.models.rope_import import plain_rope_base
from ferrule.models.settings_import import all_but_every, decoder_settings, window_settings
from ferrule.models.tensor_import import DECODER_NAMES, changed, in_layers, plus_one

WINDOW_PERIOD = 6


def sandwiched(settings: ModelSettings, weights: Weights, x: Tensor, before: str, block: Block, after: str) -> Tensor:
    y = block(settings, weights, rms_norm(weights, before, x, settings.epsilon))
    return rms_norm(weights, after, y, settings.epsilon)


gated = partial(feed_forward.gated, gating=feed_forward.geglu)


def forward(settings: ModelSettings, weights: Weights, *, causal: bool = True) -> Tensor:
    ropes = rotary(settings, weights), local_rotary(settings)
    # Files seldom state the scale. Of the published sizes, only the one of 62 layers has an unusual one.
    scale = (settings.width / Heads.of(settings).count) ** -0.5 if settings.layers == 62 else None

    def layer(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
        rope = ropes[slides(settings, WINDOW_PERIOD)]
        attend = partial(
            self_attention, rope=rope, head_norms=True, window_period=WINDOW_PERIOD, scale=scale, causal=causal
        )
        x = build.add(x, sandwiched(settings, weights, x, "attn_norm", attend, "post_attention_norm"))
        return build.add(x, sandwiched(settings, weights, x, "ffn_norm", gated, "post_ffw_norm"))

    x = stack(settings, weights, times(embed(settings, weights), settings.width**0.5), layer)
    return rms_norm(weights, "output_norm", x, settings.epsilon)


def shared_settings(config: Config) -> dict[str, Any]:
    require(config, "hidden_activation", "gelu_pytorch_tanh")
    period = setting(config, "sliding_window_pattern", int, WINDOW_PERIOD)
    keys = decoder_settings({**config, "hidden_act": None, "is_causal": None}) | window_settings(
        config, all_but_every(config, period)
    )
    if config.get("final_logit_softcapping"):
        keys["final_logit_softcapping"] = setting(config, "final_logit_softcapping", float)
    return keys | {"rope.freq_base_swa": plain_rope_base(config, "sliding_attention")}


def checkpoint_settings(config: Config) -> dict[str, Any]:
    require(config, "attn_logit_softcapping", 0)
    return shared_settings(config) | {"attention.scale": setting(config, "query_pre_attn_scalar", float, 256) ** -0.5}


_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
DEFAULTS = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
FAMILY = LanguageFamily(
    "gemma3",
    forward,
    {"gemma3_text": DEFAULTS},
    checkpoint_settings,
    {**DECODER_NAMES, **in_layers(_NORMS)},
    arrange=lambda _, tensors: changed(tensors, r"_norm\.weight", plus_one),
    claims=lambda config: not config.get("use_bidirectional_attention"),
)
