"""Gemma 4. Beyond Gemma 3, a size may have experts, an embedding for each layer, or layers that share a cache."""

from functools import partial
from typing import Any

import numpy as np

from ferrule.graph import build
from ferrule.graph.expression import Expression
from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.attention import Heads, cached, merged, positioned, slides, window_of
from ferrule.layers.basic import adapted, linear, plain_rms_norm, rms_norm, times
from ferrule.layers.derived import constant
from ferrule.layers.rotary import local_rotary, rotary
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import stack
from ferrule.layers.vocabulary import embed
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require, setting
from ferrule.models.family import LanguageFamily
from ferrule.models.language import gemma3
from ferrule.models.language.gemma3 import sandwiched
from ferrule.models.settings_import import expert_settings, size_settings
from ferrule.models.tensor_import import expert_names, in_layers


def forward(settings: ModelSettings, weights: Weights) -> Tensor:
    settings.require("attention.causal", True)
    ropes, epsilon = (rotary(settings, weights), local_rotary(settings)), settings.epsilon
    first_sharing = settings.layers - settings.value("attention.shared_kv_layers", int, 0)
    latest: dict[bool, Tensor] = {}  # the last cache with a window, and the last without

    def attend(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
        local = slides(settings, gemma3.WINDOW_PERIOD)
        heads = Heads.of(settings, "_swa" * local)
        if settings.layer < first_sharing:
            has_values = "attn_v.weight" in weights or "attn_qkv.weight" in weights
            q, k, *v = heads.project(weights, x, "qkv" if has_values else "qk")
            keys = positioned(settings, weights, "k", k, ropes[local], normed=True)
            values = plain_rms_norm(v[0] if v else k, epsilon)
            latest[local] = cached(weights, keys, values, window_of(settings, gemma3.WINDOW_PERIOD))
        else:
            q = heads.project(weights, x, "qkv" if "attn_qkv.weight" in weights else "q")[0]
            weights.ignore("attn_k", "attn_v")
            if local not in latest or heads.count % latest[local].inputs[0].shape[0]:
                raise settings.refuse(f"layer {settings.layer} has no cache to share")
        q = positioned(settings, weights, "q", q, ropes[local], normed=True)
        return merged(settings, weights, build.attention(q, latest[local], scale=1.0))

    def layer(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
        x = build.add(x, sandwiched(settings, weights, x, "attn_norm", attend, "post_attention_norm"))
        x = build.add(x, _feed_forward(settings, weights, x))
        if extras:
            width = extras.size // settings.layers
            own = build.part(extras, settings.layer * width, width)
            gated = build.elementwise(feed_forward.geglu, linear(weights, "inp_gate", x, own.size), own)
            x = build.add(x, rms_norm(weights, "post_norm", linear(weights, "proj", gated, x.size), epsilon))
        if "layer_output_scale.weight" not in weights:
            return x
        return build.elementwise(
            Expression.__mul__, x, build.parameter(weights.tensor("layer_output_scale.weight", 1), x.size)
        )

    x = times(embed(settings, weights), settings.width**0.5)
    extras = _layer_inputs(settings, weights, x) if settings.value("embedding_length_per_layer_input", int, 0) else None
    return rms_norm(weights, "output_norm", stack(settings, weights, x, layer), epsilon)


def _layer_inputs(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
    """Each layer's, end to end."""
    layers, width = settings.layers, settings.count("embedding_length_per_layer_input")
    looked_up = embed(settings, weights, "per_layer_token_embd", layers * width)
    projected = times(linear(weights, "per_layer_model_proj", x, layers * width), settings.width**-0.5)
    normed = rms_norm(weights, "per_layer_proj_norm", build.view(projected, layers, width), settings.epsilon)
    return build.elementwise(
        lambda a, b: (a * width**0.5 + b) * 0.5**0.5, looked_up, build.view(normed, layers * width)
    )


def _feed_forward(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
    if "ffn_gate_inp.weight" not in weights:
        return sandwiched(settings, weights, x, "ffn_norm", gemma3.gated, "post_ffw_norm")
    gain = constant(weights.values("ffn_gate_inp.scale", x.size) * x.size**-0.5)
    routed = build.norm(x, build.parameter(gain, x.size), settings.epsilon)
    router = weights.tensor("ffn_gate_inp.weight", count := feed_forward.expert_count(settings), x.size)
    scores = adapted(weights, "ffn_gate_inp", routed, build.matmul(routed, router, round_activations=False), count)
    experts = partial(feed_forward.experts, gating=feed_forward.geglu, scores=scores)
    dense = sandwiched(settings, weights, x, "ffn_norm", gemma3.gated, "post_ffw_norm_1")
    sparse = sandwiched(settings, weights, x, "pre_ffw_norm_2", experts, "post_ffw_norm_2")
    return rms_norm(weights, "post_ffw_norm", build.add(dense, sparse), settings.epsilon)


def checkpoint_settings(config: Config) -> dict[str, Any]:
    require(config, "use_bidirectional_attention", "vision")
    full = {"head_dim": config.get("global_head_dim", 512)}  # what differs in the layers that have no window
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        full["num_key_value_heads"] = config["num_global_key_value_heads"]
    if isinstance(stated := config.get("per_layer_config"), dict):
        full = next((each for each in stated.values() if isinstance(each, dict)), {})
    setting(config, "sliding_window", int)
    sharing = setting(config, "num_kv_shared_layers", int) if config.get("num_kv_shared_layers") else 0
    local, keys = size_settings(config), gemma3.shared_settings({**config, **full})
    sliding = keys["attention.sliding_window_pattern"]
    sliding[-1] = False  # as transformers insists
    doubled = (np.arange(len(sliding)) >= len(sliding) - sharing) & bool(config.get("use_double_wide_mlp"))
    cache_heads = np.where(sliding, local["attention.head_count_kv"], keys["attention.head_count_kv"])
    return keys | {
        "feed_forward_length": (keys["feed_forward_length"] << doubled).astype(np.int32),
        "attention.head_count_kv": cache_heads.astype(np.int32),
        **dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),
            local["attention.key_length"],
        ),
        "attention.shared_kv_layers": sharing,
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input") or 0,
        **(expert_settings(config) if config.get("enable_moe_block") else {}),
    }


_LAYER = {
    "layer_scalar": "layer_output_scale.weight",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_NAMES = {
    **gemma3.FAMILY.names,
    **in_layers(_LAYER),
    **expert_names("experts"),
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_ROPE = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_DEFAULTS = gemma3.DEFAULTS | {"sliding_window": 512, "hidden_size_per_layer_input": 256, "rope_parameters": _ROPE}
_UNIFIED = _DEFAULTS | {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "max_position_embeddings": 262144}
_MODEL_TYPES = {"gemma4_text": _DEFAULTS, "gemma4_unified_text": _UNIFIED}
FAMILY = LanguageFamily("gemma4", forward, _MODEL_TYPES, checkpoint_settings, _NAMES)
