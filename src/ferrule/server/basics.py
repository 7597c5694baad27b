"""Tokens, health, metrics and the chat page."""

from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ferrule.api.llm import LLM
from ferrule.server.service import Served
from ferrule.server.shapes import Many, Shape
from ferrule.server.transport import Json, new_router
from ferrule.text.chat import TEMPLATE_KEY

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


class Tokenize(Shape):
    """llama-server's names, and then vLLM's."""

    NEUTRAL = {"with_pieces": (False,)}

    model: str = ""
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    prompt: str = ""
    add_special_tokens: bool = False


class Detokenize(Shape):
    model: str = ""
    tokens: Many[int]


@router.post("/tokenize")
async def tokenize(body: Tokenize, service: Served) -> Response:
    def answer(llm: LLM) -> Json:
        opened = body.add_special or body.add_special_tokens
        tokens = llm.tokenize(body.content or body.prompt, bos=opened, controls=body.parse_special)
        return Json({"tokens": tokens, "count": len(tokens)})

    async with service.use(await service.find(body.model), LLM) as resident:
        return await service.tokenizing(answer, resident.loaded)


@router.post("/detokenize")
async def detokenize(body: Detokenize, service: Served) -> Response:
    async with service.use(await service.find(body.model), LLM) as resident:
        return await Json.built(lambda: dict.fromkeys(("content", "prompt"), resident.loaded.detokenize(body.tokens)))


@router.get("/tokenizer_info")
async def tokenizer_info(service: Served, model: str = "") -> Response:
    """With this, lm-eval needs no copy of the tokenizer."""
    async with service.use(await service.find(model), LLM) as resident:
        llm = resident.loaded
        ids = {f"{name}_token": llm.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")}
        texts = {name: None if token is None else llm.detokenize([token]) for name, token in ids.items()}
        return Json(texts | {"chat_template": llm.metadata.get(TEMPLATE_KEY)})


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
