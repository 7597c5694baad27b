"""Finding a model's family. Each module of `models.language` and `models.codecs` defines one, as FAMILY."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ferrule.base.errors import Error
from ferrule.graph.ops import Weight
from ferrule.layers.settings import Settings
from ferrule.layers.weights import ModelFile, Weights
from ferrule.models import codecs, language
from ferrule.models.checkpoint import Config
from ferrule.models.codec import CodecFamily, CodecModel
from ferrule.models.codec_import import canonical
from ferrule.models.family import LanguageFamily

CODEC_LAYOUT, CODEC_LAYOUT_VERSION = "ferrule.codec_layout", 1  # a file without the key is codec.cpp's

Family = LanguageFamily | CodecFamily
Kind = TypeVar("Kind", bound=Family)


class _View(NamedTuple):
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Weight]
    value: Callable[..., Any]


@cache
def _families() -> list[Family]:
    modules = (each for kind in (language, codecs) for each in pkgutil.iter_modules(kind.__path__, f"{kind.__name__}."))
    return [importlib.import_module(module.name).FAMILY for module in modules]


def _find(name: object, known: dict[str, Family]) -> Family:
    if isinstance(name, str) and name in known:
        return known[name]
    raise Error(f"Ferrule does not support the architecture {name!r}. Supported: {', '.join(sorted(known))}.")


def family_for_checkpoint(config: Config) -> Family:
    recognized = (each for each in _families() if isinstance(each, CodecFamily) and each.recognizes(config))
    model_type = config.get("model_type") or next((each.model_types[0] for each in recognized), None)
    claiming = (family for family in _families() if isinstance(family, CodecFamily) or family.claims(config))
    family = _find(model_type, {name: family for family in claiming for name in family.model_types})
    if config.get("quantization_config") and not (isinstance(family, LanguageFamily) and family.packed):
        raise Error("This checkpoint is already quantized. Use the model's unquantized checkpoint.")
    return family


def _architectures(family: Family) -> tuple[str, ...]:
    return family.architecture, *(family.other_architectures if isinstance(family, LanguageFamily) else ())


def family_for_file(file: ModelFile, kind: type[Kind]) -> Kind:
    known = {name: family for family in _families() for name in _architectures(family)}
    family = _find(file.value("general.architecture", str), known)
    if isinstance(family, kind):
        return family
    if isinstance(family, CodecFamily):
        raise Error(f"{file.path} is an audio codec. Use `ferrule encode`, `ferrule decode` or ferrule.Codec.")
    raise Error(f"{file.path} is a language model. Use `ferrule run` or ferrule.LLM.")


def codec_model(file: ModelFile, *, round_activations: bool = False) -> tuple[CodecModel, Weights]:
    """The codec, and its tensors under Ferrule's names, every one checked and used."""
    family = family_for_file(file, CodecFamily)
    if (version := file.value(CODEC_LAYOUT, int, None)) is None:
        file = _View(file.path, file.metadata, canonical(family.mend(file.tensors), family.renames), file.value)
    elif version != CODEC_LAYOUT_VERSION:
        raise Error(f"{file.path} is in version {version} of Ferrule's layout for codecs. Upgrade Ferrule to run it.")
    model = family.forward(Settings(file, "codec"), weights := Weights(file, round_activations))
    weights.check_all_used()
    if not model.sees_whole_clip and model.decoded_hop != model.hop:
        raise Error(f"{file.path} cannot run: its encoder and its decoder disagree about the samples in a frame.")
    return model, weights
