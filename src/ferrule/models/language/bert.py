"""BERT, for embedding and reranking: MiniLM, BGE, E5 and the like."""

from functools import partial
from typing import Any

from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.activations import gelu
from ferrule.layers.attention import self_attention
from ferrule.layers.pooling import Pooling
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import encoder
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config, require, setting
from ferrule.models.family import LanguageFamily
from ferrule.models.lazy import Tensors
from ferrule.models.settings_import import size_settings
from ferrule.models.tensor_import import in_layers


def forward(settings: ModelSettings, weights: Weights) -> Tensor:
    attend, transform = partial(self_attention, causal=False), partial(feed_forward.plain, activation=gelu)
    return encoder(settings, weights, attend, transform, learned_positions=True)


def encoder_settings(config: Config) -> dict[str, Any]:
    epsilon = setting(config, "layer_norm_eps", float, 1e-12)
    return size_settings(config) | {"attention.layer_norm_epsilon": epsilon, "attention.causal": False}


def checkpoint_settings(config: Config) -> dict[str, Any]:
    require(config, "hidden_act", "gelu")
    require(config, "position_embedding_type", "absolute")
    require(config, "is_decoder", False)
    if "Classification" not in str(config.get("architectures")):
        return encoder_settings(config)
    return encoder_settings(config) | {"pooling_type": Pooling.RANK.value, "classifier.output_labels": ["score"]}


def arrange(settings: ModelSettings, tensors: Tensors) -> Tensors:
    """Only a reranker uses the pooler."""
    ranks = "cls.output.weight" in settings.file.tensors
    return {name: tensor for name, tensor in tensors.items() if ranks or not name.startswith("cls.")}


EMBEDDING_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "embeddings.position_ids": None,
}
_LAYER = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_NAMES = {**EMBEDDING_NAMES, **in_layers(_LAYER, "encoder.layer"), "pooler.dense": "cls", "classifier": "cls.output"}
FAMILY = LanguageFamily(
    "bert", forward, {"bert": {"max_position_embeddings": 512}}, checkpoint_settings, _NAMES, arrange
)
