"""/v1/models. Anthropic's API has the same path, so each entry has the fields of both."""

from fastapi import Response

from ferrule.server.descriptions import outline
from ferrule.server.service import Served, Service
from ferrule.server.shapes import Object
from ferrule.server.transport import Json, new_router
from ferrule.store.catalog import Model

router = new_router()


@router.get("/models")
async def list_models(service: Served) -> Response:
    models = await service.models()
    ends = {"first_id": models[0].name, "last_id": models[-1].name} if models else {}
    return await Json.built(
        lambda: {"object": "list", "data": [_entry(service, model) for model in models], "has_more": False} | ends
    )


@router.get("/models/{name:path}")
async def get_model(name: str, service: Served) -> Response:
    model = await service.find(name)
    return await Json.built(lambda: _entry(service, model))


def _entry(service: Service, model: Model) -> Object:
    context = service.settings.context or outline(model).context or None
    openai = {"id": model.name, "object": "model", "created": int(model.modified.timestamp()), "owned_by": "ferrule"}
    anthropic = {"type": "model", "display_name": model.name, "created_at": model.modified, "lifecycle": "active"}
    return openai | anthropic | {"max_input_tokens": context}
