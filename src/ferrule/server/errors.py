"""Failures, each told in the shape of the API that was called."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response

from ferrule.api.prompts import PromptTooLong
from ferrule.base.errors import Error
from ferrule.store.catalog import NotFound

_log = logging.getLogger(__name__)
_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS: Mapping[int, Mapping[str, str]] = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Error):
    """An error with its HTTP status. Any other `Error` is a 400."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def __reduce__(self) -> tuple[Any, ...]:
        """It may be raised in another process."""
        return Refusal, (self.status, str(self)), vars(self)


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case NotFound():
            return Refusal(404, str(error), code="model_not_found")
        case PromptTooLong():
            return Refusal(400, str(error), code="context_length_exceeded")
        case Error():
            return Refusal(400, str(error))
        case MemoryError():
            return Refusal(503, "The server is out of memory. Close other programs, or choose a smaller model.")
        case OSError():
            return Refusal(503, f"The server cannot use its files: {error}.")
    _log.error("A request failed.", exc_info=error)
    return Refusal(500, f"Ferrule has a bug ({type(error).__name__}). The server's log has the details.")


def speaks_anthropic(connection: HTTPConnection) -> bool:
    return connection.scope["path"].startswith("/v1/messages") or "anthropic-version" in connection.headers


def error_body(connection: HTTPConnection, refusal: Refusal) -> dict[str, Any]:
    if connection.scope["path"].startswith("/api/"):
        return {"error": str(refusal)}
    error = {"type": _KINDS.get(refusal.status, "invalid_request_error"), "message": str(refusal)}
    if speaks_anthropic(connection):
        return {"type": "error", "error": error}
    return {"error": error | {"param": refusal.param, "code": refusal.code}}


async def error_response(connection: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # the router's: no such path, or no such method
        called = f"{connection.scope.get('method', 'WebSocket')} {connection.scope['path']:.200}"
        refusal, headers = Refusal(error.status_code, f"{called}: {error.detail}."), error.headers
    else:
        headers = _HEADERS.get((refusal := as_refusal(error)).status)
    return Response(json.dumps(error_body(connection, refusal)), refusal.status, headers, "application/json")
