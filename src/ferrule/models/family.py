"""What a language model's file provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ferrule.graph.nodes import Tensor
from ferrule.layers.weights import Settings, Weights
from ferrule.models.checkpoint import Config, LazyTensor


@dataclass(frozen=True)
class LanguageFamily:
    architecture: str  # `general.architecture` in GGUF, and the prefix of its keys
    model_types: tuple[str, ...]  # `model_type` in config.json
    checkpoint_settings: Callable[[Config], dict[str, Any]]  # GGUF keys, without their prefix
    import_tensors: Callable[[Config, Mapping[str, LazyTensor]], dict[str, LazyTensor]]
    forward: Callable[[Settings, Weights, int], Tensor]  # given the size of the vocabulary, the logits

    def import_metadata(self, config: Config) -> dict[str, Any]:
        return {f"{self.architecture}.{key}": value for key, value in self.checkpoint_settings(config).items()}
