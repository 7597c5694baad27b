"""/api/version, /api/tags, /api/ps and /api/show."""

import json
from datetime import UTC, datetime

from fastapi import Response

from ferrule.base.version import __version__
from ferrule.server.descriptions import outline, particulars, use_of
from ferrule.server.ollama.modelfile import modelfile, parameters
from ferrule.server.service import Served
from ferrule.server.shapes import Object, Shape
from ferrule.server.transport import Json, new_router
from ferrule.store.catalog import Model

router = new_router()

_OLLAMA_VERSION = "0.24.0"  # clients choose features by it, so it is that of the API which is spoken
_FOR_EVER = datetime(2200, 1, 1, tzinfo=UTC).timestamp()


class Naming(Shape):
    """`name` is the older spelling, and Ollama's own client sends both."""

    model: str = ""
    name: str = ""

    @property
    def wanted(self) -> str:
        return self.model or self.name


class Show(Naming):
    NEUTRAL = {"system": ("",), "template": ("",), "options": ({},)}

    verbose: bool = False


@router.head("/version", include_in_schema=False)
@router.get("/version")
async def version() -> Response:
    return Json({"version": _OLLAMA_VERSION, "ferrule": __version__})


@router.head("/tags", include_in_schema=False)
@router.get("/tags")
async def tags(service: Served) -> Response:
    models = await service.models()
    entries = (_entry(model) | {"modified_at": model.modified, "use": use_of(model)} for model in models)
    return await Json.built(lambda: {"models": list(entries)})


@router.get("/ps")
async def ps(service: Served) -> Response:
    states = []
    for resident in service.residents.in_memory:
        expires = datetime.fromtimestamp(min(resident.expires, _FOR_EVER), UTC)
        context = getattr(resident.loaded, "context", 0)
        states.append((resident.model, {"expires_at": expires, "size_vram": 0, "context_length": context}))
    return await Json.built(lambda: {"models": [_entry(model) | state for model, state in states]})


@router.post("/show")
async def show(body: Show, service: Served) -> Response:
    model = await service.find(body.wanted)
    preset, listed = model.preset, parameters(model.preset)
    told = {
        "modified_at": model.modified,
        "modelfile": modelfile(model),
        "parameters": "\n".join(f"{name:<30} {json.dumps(value, ensure_ascii=False)}" for name, value in listed),
        "system": preset.system,
        "messages": list(map(dict, preset.messages)),
        "license": "\n".join(preset.licenses),
    }
    context = service.settings.context
    return await Json.built(lambda: told | {"details": _details(model)} | particulars(model, context, body.verbose))


def _entry(model: Model) -> Object:
    names = {"name": model.name, "model": model.name}
    return names | {"size": model.size, "digest": model.digest, "details": _details(model)}


def _details(model: Model) -> Object:
    brief = outline(model)
    size = f"{brief.weights / 1e9:.1f}B" if brief.weights >= 1e9 else f"{brief.weights / 1e6:.2f}M"
    details: Object = {"parent_model": "", "format": "gguf", "family": brief.family, "families": [brief.family]}
    details |= {"parameter_size": size, "quantization_level": brief.file_type}
    return details | {"context_length": brief.context, "embedding_length": brief.width}
