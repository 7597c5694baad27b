"""GPT-2."""

from functools import partial
from typing import Any

from ferrule.graph import build
from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.activations import gelu_tanh
from ferrule.layers.attention import self_attention
from ferrule.layers.basic import layer_norm
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import decoder
from ferrule.layers.vocabulary import embed, positions
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require, setting
from ferrule.models.family import LanguageFamily
from ferrule.models.lazy import Tensors
from ferrule.models.tensor_import import changed, in_layers


def forward(settings: ModelSettings, weights: Weights) -> Tensor:
    x = build.add(embed(settings, weights), positions(settings, weights))
    return decoder(
        settings, weights, self_attention, partial(feed_forward.plain, activation=gelu_tanh), x=x, norm=layer_norm
    )


def checkpoint_settings(config: Config) -> dict[str, Any]:
    require(config, "activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    require(config, "scale_attn_weights", True)
    require(config, "scale_attn_by_inverse_layer_idx", False)
    width = setting(config, "n_embd", int)
    return {
        "block_count": setting(config, "n_layer", int),
        "context_length": setting(config, "n_positions", int, 1024),
        "embedding_length": width,
        "feed_forward_length": setting(config, "n_inner", int, 4 * width),
        "attention.head_count": setting(config, "n_head", int),
        "attention.layer_norm_epsilon": setting(config, "layer_norm_epsilon", float, 1e-5),
    }


def arrange(settings: ModelSettings, tensors: Tensors) -> Tensors:
    return changed(tensors, r"(qkv|_output|up|down)\.weight", lambda matrix: matrix.transposed())


_LAYER = {
    "ln_1": "attn_norm",
    "attn": None,  # its "bias" is the causal mask
    "attn.masked_bias": None,
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "lm_head": "output",
    **in_layers(_LAYER, "h"),
}
FAMILY = LanguageFamily("gpt2", forward, {"gpt2": {"tie_word_embeddings": True}}, checkpoint_settings, _NAMES, arrange)
