"""Qwen3.5, a hybrid. Most layers have a gated delta rule, and the rest have attention with a gate."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.activations import sigmoid
from ferrule.layers.attention import Heads, cached, merged, positioned
from ferrule.layers.hybrid import gated_delta_net, recurrent_heads
from ferrule.layers.rotary import rotary
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import Block, decoder
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, setting
from ferrule.models.family import LanguageFamily
from ferrule.models.lazy import LazyTensor, Tensors
from ferrule.models.settings_import import all_but_every, decoder_settings, layers_of_type
from ferrule.models.tensor_import import DECODER_NAMES, changed, in_layers, plus_one


def forward(settings: ModelSettings, weights: Weights, block: Block = feed_forward.gated) -> Tensor:
    settings.require("attention.causal", True)
    rope, period = rotary(settings, weights), settings.count("full_attention_interval", 4)

    def mix(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
        if settings.marked("attention.recurrent_layers", period):
            return gated_delta_net(settings, weights, x)
        heads = Heads.of(settings)
        if (width := heads.key_width) != heads.value_width:
            raise settings.refuse("its keys and its values must be equally wide")
        both, k, v = heads.project(weights, x, "Qkv")
        q, k = (
            positioned(settings, weights, *each, rope, normed=True)
            for each in (("q", build.part(both, 0, width)), ("k", k))
        )
        mixed = build.attention(q, cached(weights, k, v), width**-0.5)
        return merged(
            settings,
            weights,
            build.elementwise(lambda y, gate: y * sigmoid(gate), mixed, build.part(both, width, width)),
        )

    return decoder(settings, weights, mix, block, second_norm="post_attention_norm")


def checkpoint_settings(config: Config) -> dict[str, Any]:
    heads, period = setting(config, "linear_num_value_heads", int), setting(config, "full_attention_interval", int, 4)
    keys = decoder_settings(config)
    return keys | {
        "full_attention_interval": period,
        "attention.recurrent_layers": layers_of_type(config, "linear_attention", all_but_every(config, period)),
        "ssm.conv_kernel": setting(config, "linear_conv_kernel_dim", int),
        "ssm.state_size": setting(config, "linear_key_head_dim", int),
        "ssm.group_count": setting(config, "linear_num_key_heads", int),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * setting(config, "linear_value_head_dim", int),
        # How an image's axes share the pairs. It changes nothing for text, but llama.cpp asks for it.
        "rope.dimension_sections": np.array(
            [(keys["rope.dimension_count"] // 2 + i) // 3 for i in (2, 1, 0)] + [0], np.int32
        ),
    }


def arrange(settings: ModelSettings, tensors: Tensors) -> Tensors:
    """In the checkpoint, the heads that share a key are neighbours. In GGUF, they take turns."""
    key_heads, heads, values = recurrent_heads(settings)

    def order(length: int, moved: int) -> NDArray[np.int64]:
        """Of so many entries, of which the last belong to the heads."""
        if length < moved:
            raise settings.refuse("its recurrent layers' tensors are smaller than its settings call for")
        own = np.arange(length - moved, length).reshape(key_heads, heads // key_heads, -1)
        return np.concatenate([np.arange(length - moved), own.swapaxes(0, 1).ravel()])

    changes: dict[str, Callable[[LazyTensor], LazyTensor]] = {
        r"(?<!ssm)_norm\.weight": plus_one,
        r"ssm_a$": lambda logarithm: logarithm.map(lambda each: -np.exp(each.astype(np.float32))),
        r"ssm_conv1d": lambda kernel: kernel.map(np.asarray, kernel.shape[-1:]),
        r"attn_qkv|attn_gate|ssm_conv1d\.": lambda tensor: tensor.take(order(tensor.shape[0], values)),
        r"ssm_(a|dt|beta|alpha)\b": lambda tensor: tensor.take(order(tensor.shape[0], heads)),
        r"ssm_out": lambda matrix: matrix.take_columns(order(matrix.shape[-1], values)),
    }
    for pattern, change in changes.items():
        tensors = changed(tensors, pattern, change)
    return tensors


_LAYER = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}
FAMILY = LanguageFamily(
    "qwen35", forward, {"qwen3_5_text": DEFAULTS}, checkpoint_settings, {**DECODER_NAMES, **in_layers(_LAYER)}, arrange
)
