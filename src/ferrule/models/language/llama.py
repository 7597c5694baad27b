"""Llama 1 to 3, and the models that share its shape, such as SmolLM2 and TinyLlama."""

from collections.abc import Mapping
from typing import Any

from ferrule.base.errors import Error
from ferrule.graph.build import add
from ferrule.graph.nodes import Tensor
from ferrule.layers.attention import Heads, rope_frequencies, self_attention
from ferrule.layers.basic import gated_feed_forward, rms_norm
from ferrule.layers.vocabulary import embed, logits
from ferrule.layers.weights import Settings, Weights
from ferrule.models.checkpoint import Config, LazyTensor, renamed, require, setting
from ferrule.models.family import LanguageFamily
from ferrule.models.rope_import import interleave_pairs, rope_settings, rope_tensors


def forward(settings: Settings, weights: Weights, vocabulary: int) -> Tensor:
    if "blk.0.ffn_gate_inp.weight" in weights:
        raise settings.refuse("it is a mixture of experts, which Ferrule does not support")
    heads, epsilon = Heads.of(settings), settings.number("attention.layer_norm_rms_epsilon")
    frequencies = rope_frequencies(settings, weights, heads)
    x = embed(weights, vocabulary, settings.count("embedding_length"))
    for index in range(settings.count("block_count", most=1024)):
        block = weights.within(f"blk.{index}")
        x = add(
            x, self_attention(block, rms_norm(block, "attn_norm", x, epsilon), heads, frequencies, interleaved=True)
        )
        hidden_width = settings.count("feed_forward_length")
        x = add(x, gated_feed_forward(block, rms_norm(block, "ffn_norm", x, epsilon), hidden_width))
    return logits(weights, rms_norm(weights, "output_norm", x, epsilon), vocabulary)


_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "model.layers.{}.self_attn.rotary_emb.inv_freq": None,
    "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
    "model.norm": "output_norm",
    "lm_head": "output",
}


def _head_width(config: Config) -> int:
    usual = setting(config, "hidden_size", int) // setting(config, "num_attention_heads", int)
    return setting(config, "head_dim", int, usual)


def checkpoint_settings(config: Config) -> dict[str, Any]:
    require(config, "hidden_act", "silu", "swish")
    require(config, "is_causal", True)
    heads = setting(config, "num_attention_heads", int)
    return {
        "block_count": setting(config, "num_hidden_layers", int),
        "context_length": setting(config, "max_position_embeddings", int, 2048),
        "embedding_length": setting(config, "hidden_size", int),
        "feed_forward_length": setting(config, "intermediate_size", int),
        "attention.head_count": heads,
        "attention.head_count_kv": setting(config, "num_key_value_heads", int, heads),
        "attention.key_length": _head_width(config),
        "attention.value_length": _head_width(config),
        "attention.layer_norm_rms_epsilon": setting(config, "rms_norm_eps", float, 1e-6),
        **rope_settings(config, _head_width(config)),
    }


def import_tensors(config: Config, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    result = renamed(tensors, _NAMES) | rope_tensors(config, _head_width(config))
    for name, tensor in result.items():
        if ".attn_q." in name or ".attn_k." in name:
            result[name] = interleave_pairs(tensor, _head_width(config))
    if not config.get("tie_word_embeddings") and "output.weight" not in result:
        raise Error("The checkpoint lacks lm_head.weight, and its config.json does not tie it to the embeddings.")
    return result


FAMILY = LanguageFamily("llama", ("llama",), checkpoint_settings, import_tensors, forward)
