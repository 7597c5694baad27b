"""The routes that need no model: health, metrics and the chat page."""

from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ferrule.server.service import Served
from ferrule.server.transport import Json, new_router

router = new_router()

_PAGE = Path(__file__).with_name("page")
# Spelled out, because on Windows the registry can say that a script is plain text.
_MEDIA = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FILES = {f"/{path.name}": path for path in _PAGE.iterdir() if path.suffix in _MEDIA} | {"/": _PAGE / "index.html"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
PUBLIC = frozenset([*_FILES, "/health"])  # these need no key


@router.get("/health")
async def health() -> Response:
    return Json({"status": "ok"})


@router.get("/metrics")
def metrics(service: Served) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _page(request: Request) -> Response:
    path = _FILES[request.scope["route"].path]
    return FileResponse(path, headers=_PAGE_HEADERS, media_type=_MEDIA[path.suffix])


for _address in _FILES:
    router.add_api_route(_address, _page, methods=["GET", "HEAD"], include_in_schema=False)
