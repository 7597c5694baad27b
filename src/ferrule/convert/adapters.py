"""Reading adapters: LoRA as GGUF or as PEFT saves it, and control vectors."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ferrule import gguf
from ferrule.base.errors import Error
from ferrule.graph.ops import Weight
from ferrule.layers.adapters import Adapters, LowRank
from ferrule.layers.settings import ModelSettings


@dataclass(frozen=True)
class LoRA:
    """A GGUF file, or a folder that PEFT saved."""

    path: str | os.PathLike[str]
    scale: float = 1.0


@dataclass(frozen=True)
class ControlVector:
    """A GGUF file with a direction for each of some layers. `layers`, such as range(10, 21), chooses among them."""

    path: str | os.PathLike[str]
    scale: float = 1.0
    layers: Iterable[int] | None = None


Adapter = LoRA | ControlVector | str | os.PathLike[str]


@contextlib.contextmanager
def open_adapters(given: Iterable[Adapter], settings: ModelSettings) -> Iterator[Adapters]:
    """For the model with these settings. A bare path is an adapter of either kind, at its full strength."""
    adapters = Adapters()
    with contextlib.ExitStack() as files:
        for adapter in given:
            named, scale = (adapter.path, adapter.scale) if isinstance(adapter, LoRA | ControlVector) else (adapter, 1)
            if not isinstance(named, str | os.PathLike):
                raise Error(f"An adapter is a path, a ferrule.LoRA or a ferrule.ControlVector, not {adapter!r:.80}.")
            if not isinstance(scale, numbers.Real) or not math.isfinite(scale):
                raise Error(f"The scale of {named} must be a finite number, not {scale!r}.")
            if not (path := Path(named).expanduser()).exists():
                raise Error(f"There is no adapter at {path}. Name a .gguf file, or a folder that PEFT saved.")
            if path.is_dir() or path.stem in ("adapter_model", "adapter_config"):
                from ferrule.convert.peft import peft_changes

                if isinstance(adapter, ControlVector):
                    raise Error(f"{path} is not a control vector, which is a GGUF file.")
                changes = peft_changes(path if path.is_dir() else path.parent, float(scale), settings)
            else:
                file = files.enter_context(gguf.open(path))
                steers = file.value("general.architecture", str, "") == "controlvector"
                if isinstance(adapter, ControlVector) or (steers and not isinstance(adapter, LoRA)):
                    _add_directions(adapters, file, float(scale), getattr(adapter, "layers", None), settings)
                    continue
                changes = _gguf_changes(file, float(scale), settings)
            for name, change in changes.items():
                adapters.low_ranks[name].append(change)
        yield adapters


def _gguf_changes(file: gguf.File, scale: float, settings: ModelSettings) -> dict[str, LowRank]:
    if file.value("adapter.type", str, None) != "lora" or not file.tensors:
        raise Error(f"{file.path} is not a LoRA adapter.")
    if (architecture := file.value("general.architecture", str)) != settings.prefix:
        raise Error(f"{file.path} is an adapter for {architecture} models, and this one is {settings.prefix}.")
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise Error(
            f"{file.path} is an activated LoRA, which applies only after certain tokens. That is not supported."
        )
    alpha, factors = file.value("adapter.lora.alpha", float, 0.0), defaultdict[str, dict[str, Weight]](dict)
    for name, tensor in file.tensors.items():
        if not (found := re.fullmatch(r"(.*)\.weight\.lora_([ab])", name)) or len(tensor.shape) < 2 or not tensor.size:
            raise Error(f"{file.path} holds {name}, which is no low-rank factor. Merge this adapter into its model.")
        factors[found[1]][found[2]] = tensor
    if lone := [name for name, pair in factors.items() if len(pair) < 2]:
        raise Error(f"{file.path} has only one of the two factors for {lone[0]}. Convert the adapter again.")
    return {
        name: LowRank(file.path, pair["a"], pair["b"], scale * (alpha / pair["b"].shape[-1] if alpha else 1))
        for name, pair in factors.items()
    }


def _add_directions(
    adapters: Adapters, file: gguf.File, scale: float, layers: Iterable[int] | None, settings: ModelSettings
) -> None:
    directions = {}
    for name, tensor in file.tensors.items():
        if not (found := re.fullmatch(r"(?a)direction\.(\d{1,9})", name)):
            raise Error(f"{file.path} is not a control vector: it holds {name}.")
        if int(found[1]) >= settings.layers or tensor.shape != (settings.width,):
            raise Error(
                f"{file.path} is a control vector for another model: it has {name} of shape {tensor.shape}, and "
                f"this model has layers 0 to {settings.layers - 1}, of width {settings.width}."
            )
        directions[int(found[1])] = tensor.numpy().astype(np.float32) * scale
    if not isinstance(layers, Iterable | None):
        raise Error(f"A control vector's layers must be several numbers, such as range(10, 21), not {layers!r}.")
    wanted = directions if layers is None else layers if isinstance(layers, range) else list(layers)
    if not (chosen := [layer for layer in directions if layer in wanted]):
        raise Error(f"{file.path} has no direction for the chosen layers. It has them for {sorted(directions)}.")
    for layer in chosen:
        adapters.directions[layer] = adapters.directions.get(layer, 0) + directions[layer]
