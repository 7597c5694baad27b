"""Finding a model's family. Each module of `models.language` that defines FAMILY is one."""

import importlib
import pkgutil
from functools import cache

from ferrule.base.errors import Error
from ferrule.graph.nodes import Graph
from ferrule.layers.weights import ModelFile, Settings, Weights
from ferrule.models import language
from ferrule.models.checkpoint import Config
from ferrule.models.family import Family


@cache
def _families() -> list[Family]:
    modules = pkgutil.iter_modules(language.__path__, f"{language.__name__}.")
    return [importlib.import_module(module.name).FAMILY for module in modules]


def _find(name: object, known: dict[str, Family]) -> Family:
    if isinstance(name, str) and name in known:
        return known[name]
    raise Error(f"Ferrule does not support the architecture {name!r}. Supported: {', '.join(sorted(known))}.")


def family_for_checkpoint(config: Config) -> Family:
    return _find(config.get("model_type"), {name: family for family in _families() for name in family.model_types})


def family_for_file(file: ModelFile) -> Family:
    return _find(file.value("general.architecture", str), {family.architecture: family for family in _families()})


def language_graph(file: ModelFile, vocabulary: int) -> Graph:
    """Tokens to logits, with every tensor of the file checked and used."""
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise Settings(file).refuse("its weights expect rotated activations (prism.hadamard), which is not supported")
    weights = Weights(file, round_activations=True)
    graph = Graph(family_for_file(file).forward(Settings(file), weights, vocabulary))
    weights.check_all_used()
    return graph
