"""Bodies in, and whole or streamed answers out. Work for a client that has left is cancelled."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

import anyio
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import Receive, Scope, Send

from ferrule.server.errors import Refusal, as_refusal, error_body
from ferrule.server.settings import MOST_BODY_BYTES, SILENT_SECONDS
from ferrule.server.shapes import Object, parse

Chunks = AsyncGenerator[bytes, None]

_CLIENT_LEFT = 499
_PING_SECONDS = 15


def dumps(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")


def line(value: object) -> bytes:
    return dumps(value) + b"\n"


def event(value: Object) -> bytes:
    """A server-sent event. It is named if it has a type."""
    name = f"event: {value['type']}\n".encode() if "type" in value else b""
    return b"%sdata: %s\n\n" % (name, dumps(value))


class Json(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return dumps(content)

    @staticmethod
    async def built(build: Callable[[], object]) -> "Json":
        """For an answer that can be large."""
        return await run_in_threadpool(lambda: Json(build()))


class Lines(Response):
    """JSON, a line at a time. The status waits for the first chunk, so what fails before it is a plain error."""

    media_type = "application/x-ndjson"
    _frame: Callable[[Object], bytes] = staticmethod(line)

    def __init__(self, chunks: Chunks) -> None:
        self._chunks, self.status_code, self.background = chunks, 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(chunk: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": chunk, "more_body": more})

        with _while_connected(receive):
            async with contextlib.aclosing(self._chunks) as chunks:
                first, last = await anext(chunks), b""
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                await write(first)
                try:
                    with _beside(self._keep_open(write)):
                        async for chunk in chunks:
                            if chunk:
                                await write(chunk)
                except Exception as error:
                    last = self._frame(error_body(HTTPConnection(scope), as_refusal(error)))
            await write(last, more=False)

    async def _keep_open(self, write: Callable[[bytes], Coroutine[Any, Any, None]]) -> None:
        """Lines have no way to say nothing."""


class Events(Lines):
    media_type = "text/event-stream"
    _frame = staticmethod(event)

    async def _keep_open(self, write: Callable[[bytes], Coroutine[Any, Any, None]]) -> None:
        """Clients and proxies give up on silence, and a long prompt can take minutes."""
        while True:
            await asyncio.sleep(_PING_SECONDS)
            await write(b": ping\n\n")


async def body_chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    size, chunks = 0, request.stream()
    stated = int(request.headers.get("content-length", 0))
    while max(size, stated) <= limit:
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise Refusal(408, f"The request's body stopped coming for {SILENT_SECONDS} s.") from None
        if chunk is None:
            return
        size += len(chunk)
        yield chunk
    raise Refusal(413, f"The request's body is larger than {limit:,} bytes, which is the limit.")


class _Parsed(Request):
    """Hands FastAPI a body that is checked already. It is JSON whatever its type says, as curl's examples need."""

    def __init__(self, request: Request, shape: object) -> None:
        headers = [(name, value) for name, value in request.headers.raw if name != b"content-type"]
        super().__init__({**request.scope, "headers": [*headers, (b"content-type", b"application/json")]})
        self._body, self._json = b"{}", shape


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        shape: Any = self.body_field and self.body_field.field_info.annotation

        async def handler(request: Request) -> Response:
            with contextlib.suppress(ClientDisconnect):
                if not shape:
                    return await handle(request)
                body = b"".join([chunk async for chunk in body_chunks(request, MOST_BODY_BYTES)])
                with _while_connected(request.receive):
                    return await handle(_Parsed(request, await run_in_threadpool(parse, shape, body)))
            return Response(status_code=_CLIENT_LEFT)

        return handler


def new_router() -> APIRouter:
    return APIRouter(route_class=_Route)


@contextlib.contextmanager
def _while_connected(receive: Receive) -> Iterator[None]:
    """The block is cancelled when the client leaves. The request's body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    with anyio.CancelScope() as scope, _beside(watch()):
        yield


@contextlib.contextmanager
def _beside(job: Coroutine[Any, Any, None]) -> Iterator[None]:
    task = asyncio.create_task(job)
    try:
        yield
    finally:
        task.cancel()
