"""LFM2, a hybrid. Layers with no key heads have a short convolution."""

from typing import Any

import numpy as np

from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.attention import self_attention
from ferrule.layers.hybrid import short_convolution
from ferrule.layers.rotary import rotary
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import decoder
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, setting
from ferrule.models.family import LanguageFamily
from ferrule.models.lazy import Tensors
from ferrule.models.settings_import import decoder_settings, layers_of_type
from ferrule.models.tensor_import import DECODER_NAMES, changed, in_layers


def forward(settings: ModelSettings, weights: Weights) -> Tensor:
    rope = rotary(settings, weights)

    def mix(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
        if settings.value("attention.head_count_kv", int) == 0:
            return short_convolution(settings, weights, x)
        return self_attention(settings, weights, x, rope, head_norms=True)

    return decoder(settings, weights, mix, feed_forward.gated, last_norm="token_embd_norm")


def checkpoint_settings(config: Config) -> dict[str, Any]:
    width = setting(config, "block_ff_dim", int, config.get("intermediate_size"))
    if config.get("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if config.get("block_ffn_dim_multiplier") is not None:
            unit = setting(config, "block_multiple_of", int, 256)
            width = -(-int(width * setting(config, "block_ffn_dim_multiplier", float)) // unit) * unit
    keys = decoder_settings({**config, "intermediate_size": width, "rms_norm_eps": config.get("norm_eps")})
    attending = listed if isinstance(listed := config.get("full_attn_idxs"), list) else range(keys["block_count"])
    convolving = layers_of_type(config, "conv", [layer not in attending for layer in range(keys["block_count"])])
    cache_heads = np.where(convolving, 0, keys["attention.head_count_kv"]).astype(np.int32)
    return keys | {"attention.head_count_kv": cache_heads, "shortconv.l_cache": setting(config, "conv_L_cache", int, 3)}


def arrange(settings: ModelSettings, tensors: Tensors) -> Tensors:
    return changed(tensors, r"shortconv\.conv\.weight", lambda kernel: kernel.map(np.asarray, kernel.shape[-1:]))


_LAYER = {
    "operator_norm": "attn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    **{f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
}
_NAMES = {**DECODER_NAMES, **in_layers(_LAYER), "embedding_norm": "token_embd_norm"}
_DEFAULTS = {
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
FAMILY = LanguageFamily("lfm2", forward, {"lfm2": _DEFAULTS}, checkpoint_settings, _NAMES, arrange)
