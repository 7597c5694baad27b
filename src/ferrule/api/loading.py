"""From a language model's file to its graph."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ferrule import gguf
from ferrule.backends.protocol import Backend, BoundedBackend
from ferrule.base.errors import Error, unknown_name
from ferrule.base.files import Stamp
from ferrule.convert.adapters import Adapter, open_adapters
from ferrule.graph.nodes import Graph
from ferrule.layers.pooling import Pooling
from ferrule.layers.settings import ModelSettings
from ferrule.models.assembly import Use, language_model, model_settings
from ferrule.models.dialects import standard
from ferrule.models.family import LanguageFamily
from ferrule.models.registry import family_for_file
from ferrule.runtime.devices import require_use
from ferrule.runtime.draft_model import READING_ROWS, DraftModel
from ferrule.runtime.engine import scheduler_for
from ferrule.runtime.placement.parts import Demand, Placement, place
from ferrule.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
CACHE_TYPES = {name.lower(): name for name in ("F32", "F16", "Q8_0")}
POOLINGS = {"mean": Pooling.MEAN, "cls": Pooling.CLS, "last": Pooling.LAST}
CHUNK = 512
_USEFUL_TOKENS = 8192  # of cache that devices keep room for, unless a context was asked for
_TOKENS = "tokenizer.ggml.tokens"
_PACKAGED = "qnn."  # how the keys and tensors start that `ferrule export` adds
_DRAFT_IDLE_BYTES = 256 << 20  # each wrong guess leaves a page behind


class Opened(NamedTuple):
    graph: Graph
    use: Use
    settings: ModelSettings
    tokenizer: Tokenizer
    averaged: bool  # see LanguageModel


def chosen(what: str, name: object, choices: Mapping[str, Any]) -> Any:
    """In any letter case. None stands for the default."""
    if name is not None and str(name).lower() not in choices:
        raise unknown_name(what, str(name), choices)
    return choices.get(str(name).lower())


@contextlib.contextmanager
def open_model(
    path: Path,
    context: int | None,
    cache_type: str | None,
    pooling: Pooling | None = None,
    adapters: Sequence[Adapter] = (),
) -> Iterator[Opened]:
    """The graph has to be compiled inside the block, while its files are open."""
    with gguf.open(path) as written:
        file = standard(written)
        file.tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(_PACKAGED)}
        family_for_file(file, LanguageFamily)  # before its tokenizer could be refused instead
        tokenizer = Tokenizer(file.metadata)
        settings = model_settings(file, tokenizer.size, context)
        with open_adapters(adapters, settings) as changes:
            sources = *written.stamps, *(Stamp.of(each, each.stat()) for each in changes.files)
            built = language_model(settings, pooling, changes, cache_type)
            yield Opened(replace(built.graph, sources=sources), built.use, settings, tokenizer, built.averaged)


def demand_of(opened: Opened, chunk: int, context: int | None) -> Demand:
    return Demand(chunk, context or min(opened.settings.context, _USEFUL_TOKENS), opened.settings.context)


def devices_for(opened: Opened, device: str, backends: Sequence[Backend]) -> Sequence[Backend]:
    """`backends`, unless the model is a precompiled package."""
    if not any(key.startswith(_PACKAGED) for key in opened.settings.file.metadata):
        return backends
    from ferrule.api.packages import devices_for_package

    return devices_for_package(opened.settings.file.path, device, backends)


def fitting_context(placement: Placement, context: int, *, asked_for: bool) -> int:
    for backend, graph in placement.parts:
        if graph.caches and isinstance(backend, BoundedBackend) and context > (longest := backend.longest_context):
            limit = f"On {backend.name}, this model's context is at most {longest:,} tokens."
            if asked_for:
                raise Error(f"{limit} Ask for no more, or use --device cpu.")
            _log.warning(limit)
            context = longest
    return context


def place_model(
    opened: Opened, device: str, backends: Sequence[Backend], demand: Demand, promised: Mapping[Backend, int]
) -> Placement:
    require_use(device, [placement := place(opened.graph, backends, demand, promised)])
    if len(placement.parts) > 1 or placement.passed_by:
        where = f"This model runs on {placement.device}"
        if placement.tokens < opened.settings.context:
            where += f", with room kept for {placement.tokens:,} tokens (--context keeps more)"
        why = [placement.passed_by[each.name] for each in backends if each.name in placement.passed_by]
        _log.warning(" ".join([f"{where}.", *why[:1], "`ferrule plan` shows each layer."]))
    return placement


def shared_tokens(small: Opened, large: Opened) -> int:
    """How many tokens the small model can guess for the large one. It is an error if it cannot draft at all."""
    if other := next((each for each in (large, small) if each.use != "generate"), None):
        raise Error(f"{other.settings.file.path.name} does not generate text, so it has no part in drafting.")
    pairs = list(zip(*(each.settings.file.metadata[_TOKENS] for each in (large, small)), strict=False))
    if sum(a != b for a, b in pairs) > len(pairs) // 50:  # relatives differ in their control tokens
        raise Error(
            f"{small.settings.file.path.name} cannot draft for {large.settings.file.path.name}, because their "
            "vocabularies differ. Choose a smaller model of the same family."
        )
    return len(pairs)


def load_draft(
    path: Path, large: Opened, backends: Sequence[Backend], demand: Demand, cache_type: str | None
) -> tuple[DraftModel, dict[Backend, int]]:
    """Also the memory that it has yet to take."""
    with open_model(path, None, cache_type) as small:
        tokens = shared_tokens(small, large)
        placement = place(small.graph, backends, demand)
        context = fitting_context(placement, small.settings.context, asked_for=False)
        scheduler = scheduler_for(placement, min(demand.rows, READING_ROWS), _DRAFT_IDLE_BYTES)
        promised = {backend: usage.working + usage.state for backend, usage in placement.usage.items()}
        return DraftModel(scheduler, tokens, context), promised
