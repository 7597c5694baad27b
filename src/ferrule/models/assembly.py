"""A language model's whole graph: its family's layers, and the head that its use calls for."""

import math
from dataclasses import dataclass
from typing import Literal

from ferrule.formats.tensor_types import tensor_type
from ferrule.graph.nodes import Graph
from ferrule.graph.ops import Store
from ferrule.layers import pooling as heads
from ferrule.layers.adapters import Adapters
from ferrule.layers.cache_types import with_cache_type
from ferrule.layers.pooling import Pooling
from ferrule.layers.settings import ModelSettings, Settings
from ferrule.layers.vocabulary import logits
from ferrule.layers.weights import ModelFile, Weights
from ferrule.models.family import LanguageFamily
from ferrule.models.registry import family_for_file

LONGEST_CONTEXT = 1 << 24
Use = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True)
class LanguageModel:
    graph: Graph
    use: Use
    averaged: bool = False  # the graph gives a row for each token, and the embedding is their mean


def model_settings(file: ModelFile, vocabulary: int, context: int | None = None) -> ModelSettings:
    """By default, the context is the one that the model was trained for."""
    prefix = file.value("general.architecture", str)
    context = context or min(Settings(file, prefix).count("context_length", most=1 << 32), LONGEST_CONTEXT)
    return ModelSettings(file, prefix, vocabulary, context)


def language_model(
    settings: ModelSettings,
    pooling: Pooling | None = None,
    adapters: Adapters | None = None,
    cache_type: str | None = None,
) -> LanguageModel:
    """With every tensor of the file checked and used. `pooling` overrides what the file says."""
    file = settings.file
    family, weights = family_for_file(file, LanguageFamily), Weights(file, True, adapters or Adapters())
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise settings.refuse("its weights expect rotated activations (prism.hadamard), which is not supported")
    x = family.forward(settings, weights)
    x = with_cache_type(x, tensor_type(cache_type)) if cache_type else x
    pooling = pooling or heads.stated_pooling(settings, weights, x)
    if pooling is Pooling.NONE:
        model = LanguageModel(Graph(logits(settings, weights, x)), "generate")
    elif pooling is Pooling.RANK:
        model = LanguageModel(Graph(heads.score(settings, weights, x)), "rerank")
    elif pooling is Pooling.MEAN and not Graph(x).needs_whole_sequences:  # so that a long text is read in chunks
        model = LanguageModel(Graph(heads.embedding(weights, x, Pooling.LAST)), "embed", averaged=True)
    else:
        model = LanguageModel(Graph(heads.embedding(weights, x, pooling)), "embed")
    if Store.SLOTS in model.graph.piece_bytes and model.graph.long_after < math.inf:
        raise settings.refuse("it has both LongRoPE and recurrent layers, which is not supported")
    weights.ignore("v.", "a.", "mm.", *(("output.", "cls.") if pooling else ()))  # images, sound, and other heads
    weights.check_all_used()
    return model
