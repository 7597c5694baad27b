"""The routes, behind their guards."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ferrule.base.errors import Error
from ferrule.base.version import __version__
from ferrule.server import basics, tokens
from ferrule.server.anthropic import messages
from ferrule.server.codecs import clips, streams
from ferrule.server.errors import error_response
from ferrule.server.guards import Admission, SiteGuard
from ferrule.server.ollama import generation, listing, storing, vectors
from ferrule.server.openai import chat, completions, embeddings, models, responses
from ferrule.server.service import Service

_ROUTES = {
    "": [basics, tokens],
    "/v1": [chat, completions, responses, embeddings, models, messages, clips, streams],
    "/api": [generation, vectors, listing, storing],
}


def build_app(service: Service, *, loopback: bool) -> ASGIApp:
    # FastAPI's pages of documentation load scripts from the network. /openapi.json stays.
    api = FastAPI(title="Ferrule", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    api.state.service = service
    for prefix, modules in _ROUTES.items():
        for module in modules:
            api.include_router(module.router, prefix=prefix)
    for module in (chat, completions, responses, models):  # llama-server's clients may leave /v1 out
        api.include_router(module.router, include_in_schema=False)
    for kind in (Error, HTTPException, OSError, MemoryError, Exception):
        api.add_exception_handler(kind, error_response)
    admitted = Admission(api, service.settings, service.metrics, basics.PUBLIC)
    # Any origin that gets this far has been allowed.
    shared = CORSMiddleware(admitted, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"])
    return SiteGuard(shared, service.settings, loopback=loopback)
