"""Qwen3, and its models for embedding: Qwen2 with a norm on each head's queries and keys."""

from functools import partial

from ferrule.graph.nodes import Tensor
from ferrule.layers import feed_forward
from ferrule.layers.attention import self_attention
from ferrule.layers.rotary import rotary
from ferrule.layers.settings import ModelSettings
from ferrule.layers.stack import Block, decoder
from ferrule.layers.weights import Weights
from ferrule.models.family import LanguageFamily
from ferrule.models.language import qwen2
from ferrule.models.tensor_import import DECODER_NAMES


def forward(settings: ModelSettings, weights: Weights, block: Block = feed_forward.gated) -> Tensor:
    return decoder(settings, weights, partial(self_attention, rope=rotary(settings, weights), head_norms=True), block)


_MODEL_TYPES = dict.fromkeys(("qwen3", "qwen3_vl_text"), qwen2.DEFAULTS | {"head_dim": 128})
FAMILY = LanguageFamily(
    "qwen3", forward, _MODEL_TYPES, qwen2.checkpoint_settings, DECODER_NAMES, other_architectures=("qwen3vl",)
)
