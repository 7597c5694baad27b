"""Nomic Embed: BERT with rotary positions and gated feed-forward blocks."""

from functools import partial
from typing import Any

from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.attention import self_attention
from ferrule.layers.rotary import rotary
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import encoder
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require
from ferrule.models.family import LanguageFamily
from ferrule.models.language import bert
from ferrule.models.rope_import import rope_settings
from ferrule.models.tensor_import import in_layers

# Nomic's own config.json, and transformers' name for each key. Past its trained context it stretches its positions.
_OWN_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "layer_norm_epsilon": "layer_norm_eps",
    "max_trained_positions": "max_position_embeddings",
    "rotary_emb_base": "rope_theta",
    "rotary_emb_fraction": "partial_rotary_factor",
}


def forward(settings: ModelSettings, weights: Weights) -> Tensor:
    attend = partial(self_attention, rope=rotary(settings, weights), causal=False)
    return encoder(settings, weights, attend, feed_forward.gated, learned_positions=False)


def checkpoint_settings(config: Config) -> dict[str, Any]:
    for key in ("causal", "prenorm", "rotary_emb_interleaved", "rotary_emb_scale_base", "moe_every_n_layers"):
        require(config, key, False)
    require(config, "activation_function", "swiglu")
    require(config, "hidden_act", "silu")
    config = {**config, **{name: config[own] for own, name in _OWN_KEYS.items() if config.get(own) is not None}}
    keys = bert.encoder_settings(config)
    return keys | rope_settings(config, keys["attention.key_length"])


_LAYER = {
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
}
_NAMES = {
    **bert.EMBEDDING_NAMES,
    "emb_ln": "token_embd_norm",
    "pooler.dense": None,
    **in_layers(_LAYER, "encoder.layers"),
}
FAMILY = LanguageFamily("nomic-bert", forward, {"nomic_bert": {"rope_theta": 1000.0}}, checkpoint_settings, _NAMES)
