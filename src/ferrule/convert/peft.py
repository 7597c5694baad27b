"""A LoRA adapter as PEFT saves it. Its factors go through the same changes as its model's matrices did."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.base.files import read_json
from ferrule.convert.checkpoint import read_tensors
from ferrule.formats.reals import F32, real_type
from ferrule.graph.ops import Weight
from ferrule.layers.adapters import EMBEDDING, LowRank
from ferrule.layers.derived import Derived
from ferrule.layers.settings import ModelSettings
from ferrule.models.checkpoint import Config, setting
from ferrule.models.family import LanguageFamily
from ferrule.models.lazy import LazyTensor, Tensors
from ferrule.models.registry import family_for_file
from ferrule.models.tensor_import import renamed

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?([AB])(?:\.weight)?")


@dataclass(frozen=True)
class _Factored(LazyTensor):
    """The matrix `scale` * up @ down."""

    down: LazyTensor
    up: LazyTensor
    scale: float

    def take(self, order: NDArray[np.int64]) -> LazyTensor:
        return replace(self, up=self.up.take(order))

    def take_columns(self, order: NDArray[np.int64]) -> LazyTensor:
        return replace(self, down=self.down.take_columns(order))

    def transposed(self) -> LazyTensor:
        return self  # PEFT's factors are [out, rank] and [rank, in], even where the model's matrix is [in, out]


def peft_changes(folder: Path, scale: float, settings: ModelSettings) -> dict[str, LowRank]:
    weights = [folder / name for name in _WEIGHTS if (folder / name).is_file()][:1]
    if not weights or not (folder / _CONFIG).is_file():
        raise Error(f"{folder} is not an adapter that PEFT saved, which has {_CONFIG} and {_WEIGHTS[0]}.")
    family = family_for_file(settings.file, LanguageFamily)
    matrices = _matrices(folder, _checked(read_json(folder / _CONFIG)), read_tensors(weights))
    changes = {}
    for name, matrix in family.arrange(settings, renamed(matrices, family.names, family.model_types)).items():
        if not isinstance(matrix, _Factored) or "_exps" in name:
            raise Error(f"{folder} adapts {name}, which is not supported. Merge this adapter into its model.")
        name = name.removesuffix(".weight")
        down = matrix.down.transposed() if name == EMBEDDING else matrix.down
        changes[name] = LowRank(folder, _weight(name, down), _weight(name, matrix.up), scale * matrix.scale)
    if not changes:
        raise Error(f"{folder} changes nothing in the text model.")
    return changes


def _checked(config: Config) -> Config:
    # The other ways to start an adapter change the model under it too.
    plain: dict[str, list[object]] = {
        "peft_type": ["LORA"],
        "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
    }
    for key in (*plain, "use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters"):
        if config.get(key) and config[key] not in plain.get(key, []):
            raise Error(f"The adapter sets {key} to {config[key]!r}, which is not supported. Merge it into its model.")
    return config


def _matrices(folder: Path, config: Config, tensors: Tensors) -> Tensors:
    factors = defaultdict[str, Tensors](dict)
    for name, tensor in tensors.items():
        if (found := _FACTOR.fullmatch(name)) and len(tensor.shape) == 2 and all(tensor.shape):
            factors[found[1]][found[2]] = tensor
        elif ".base_layer.weight" not in name:  # a copy of what the model has
            raise Error(f"{folder} holds {name}, which is no low-rank factor. Merge this adapter into its model.")
    matrices = Tensors()
    for module, pair in factors.items():
        if len(pair) < 2:
            raise Error(f"{folder} has only one of the two factors for {module}. Save the adapter again.")
        down, up = pair["A"], pair["B"]
        scale = _alpha(config, module) / up.shape[1] ** (0.5 if config.get("use_rslora") else 1)
        matrices[f"{module}.weight"] = _Factored((up.shape[0], down.shape[1]), up.read, down, up, scale)
    return matrices


def _alpha(config: Config, module: str) -> float:
    patterns: Any = config.get("alpha_pattern") or {}
    try:
        own = [key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module.removeprefix("base_model.model."))]
        return setting(patterns, own[0], float) if own else setting(config, "lora_alpha", float, 8)
    except (re.error, TypeError, AttributeError) as error:
        raise Error(f"The adapter's alpha_pattern cannot be read: {error}.") from None


def _weight(name: str, tensor: LazyTensor) -> Weight:
    values = tensor.read(0, tensor.shape[0])
    return Derived(name, values.shape, lambda: values, real_type(values.dtype) or F32)
