"""What a language model's file provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ferrule.graph.nodes import Tensor
from ferrule.layers.settings import ModelSettings
from ferrule.layers.weights import Weights
from ferrule.models.checkpoint import Config
from ferrule.models.lazy import Tensors
from ferrule.models.tensor_import import Names


@dataclass(frozen=True)
class LanguageFamily:
    architecture: str  # `general.architecture` in GGUF, and the prefix of its keys
    forward: Callable[[ModelSettings, Weights], Tensor]  # from tokens to the last hidden states
    # Each `model_type` of config.json, with what transformers assumes there for keys that are left out.
    model_types: Mapping[str, Config]
    checkpoint_settings: Callable[[Config], dict[str, Any]]  # GGUF keys, without their prefix
    names: Names
    # Changes to the tensors, once they have their GGUF names. Adapters get them too, so any tensor may be absent.
    arrange: Callable[[ModelSettings, Tensors], Tensors] = lambda _, tensors: tensors
    claims: Callable[[Config], bool] = lambda _: True  # where two families share a `model_type`
    other_architectures: tuple[str, ...] = ()  # of multimodal files whose text model this is
    packed: bool = False  # its checkpoints may be quantized, in a way that `arrange` reads
