"""/api/pull, /api/create and its uploads, /api/copy and /api/delete."""

import asyncio
import contextlib
import hashlib
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from functools import partial

import anyio
from fastapi import Depends, Request, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from ferrule.base.errors import Error
from ferrule.server.conversations import Message
from ferrule.server.errors import Refusal
from ferrule.server.ollama.listing import Naming
from ferrule.server.service import Served, Service
from ferrule.server.shapes import Many, Object, Shape, Texts
from ferrule.server.transport import Chunks, Json, Lines, body_chunks, line, new_router
from ferrule.store import catalog
from ferrule.store.catalog import Progress


async def _check_one_store(service: Served) -> None:
    if service.settings.replicated:
        raise Refusal(403, "This would change the store of only one replica. Name the model when the server starts.")


router = new_router()
router.dependencies.append(Depends(_check_one_store))
_REPORT_SECONDS = 0.1


class Pull(Naming):
    NEUTRAL = {"username": ("",), "password": ("",)}
    HARMLESS = {"insecure"}  # a permission, which is not needed

    stream: bool = True


class Create(Naming):
    HARMLESS = {"parser", "requires"}  # Ferrule reads a reply as the template writes one

    stream: bool = True
    source: str = Field("", alias="from")
    files: dict[str, str] = {}
    adapters: dict[str, str] = {}
    quantize: str = ""
    quantization: str = ""
    system: str = ""
    template: str = ""
    renderer: str = ""
    license: Texts = []
    parameters: Object = {}
    messages: Many[Message] = []


class Copy(Shape):
    source: str
    destination: str


@router.post("/pull")
async def pull(body: Pull, service: Served) -> Response:
    def work(progress: Progress) -> object:
        return service.own(body.wanted) or catalog.pull(body.wanted, progress)

    return await _reported(service, work, body.stream)


@router.post("/create")
async def create(body: Create, service: Served) -> Response:
    _check_not_own(service, body.wanted)
    work = partial(
        catalog.create,
        body.wanted,
        source=await service.find(body.source) if body.source else None,
        files=body.files,
        adapters=body.adapters,
        quantize=body.quantize or body.quantization,
        system=body.system,
        parameters=body.parameters,
        messages=[message.plain() for message in body.messages],
        template=body.template,
        renderer=body.renderer,
        licenses=body.license,
    )
    return await _reported(service, lambda progress: work(progress=progress), body.stream)


@router.post("/copy")
async def copy(body: Copy, service: Served) -> Response:
    _check_not_own(service, body.destination)
    await run_in_threadpool(catalog.copy, await service.find(body.source) if body.source else "", body.destination)
    return Response()


@router.delete("/delete")
async def delete(body: Naming, service: Served) -> Response:
    _check_not_own(service, body.wanted)
    with contextlib.suppress(Error):  # what cannot be opened can still be deleted
        model = await run_in_threadpool(catalog.find, body.wanted)
        if any(each.model.name == model.name for each in service.residents.in_memory):  # and not under another name
            service.residents.unload(model)
    await run_in_threadpool(catalog.delete, body.wanted)
    return Response()


@router.head("/blobs/{digest}")
async def has_blob(digest: str) -> Response:
    return Response(status_code=200 if await run_in_threadpool(catalog.has_blob, digest) else 404)


@router.post("/blobs/{digest}")
async def add_blob(digest: str, request: Request, service: Served) -> Response:
    chunks = body_chunks(request, sys.maxsize)  # the store keeps an upload from filling the disk

    async def next_chunk() -> bytes | None:
        return await anext(chunks, None)

    received: Iterator[bytes] = iter(lambda: anyio.from_thread.run(next_chunk), None)
    await anyio.to_thread.run_sync(catalog.add_blob, digest, received, limiter=service.store_turns)
    return Response(status_code=201)


def _check_not_own(service: Service, name: str) -> None:
    if service.own(name):
        raise Error(f"{name} is named on the server's command line, so it cannot be replaced or deleted.")


async def _reported(service: Service, work: Callable[[Progress], object], stream: bool) -> Response:
    async def chunks() -> Chunks:
        async with contextlib.aclosing(_reports(service, work)) as reports:
            async for report in reports:
                yield line(report)

    if stream:
        return Lines(chunks())
    async with contextlib.aclosing(_reports(service, work)) as reports:
        return Json([report async for report in reports][-1])


async def _reports(service: Service, work: Callable[[Progress], object]) -> AsyncGenerator[Object, None]:
    """The work stops at its next report if nobody is left to read it."""
    fresh: dict[str, Object] = {}
    abandoned = False

    def progress(status: str, done: int, total: int) -> None:
        if abandoned:
            raise Error("The client has left.")
        digest = "sha256:" + hashlib.sha256(ascii(status).encode()).hexdigest()  # clients keep a bar for each
        fresh[status] = {"status": status} | ({"digest": digest, "total": total, "completed": done} if total else {})

    job = asyncio.create_task(anyio.to_thread.run_sync(work, progress, limiter=service.store_turns))
    job.add_done_callback(lambda job: job.cancelled() or job.exception())  # it may fail after the client has left
    try:
        while not job.done() or fresh:
            await asyncio.wait([job], timeout=_REPORT_SECONDS)
            for status in list(fresh):
                yield fresh.pop(status)
        job.result()
        yield {"status": "success"}
    finally:
        abandoned = True
