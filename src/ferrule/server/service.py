"""What all the routes share: the models by name, and those in memory."""

import contextlib
import math
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Annotated, Any

import anyio
from fastapi import Depends
from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection

from ferrule.api.codec import Codec
from ferrule.api.llm import LLM
from ferrule.base.errors import Error
from ferrule.gguf.layout import SHARD_NAME
from ferrule.server.descriptions import is_codec
from ferrule.server.errors import Refusal
from ferrule.server.metrics import Metrics
from ferrule.server.residents import Loaded, Resident, Residents, Result
from ferrule.server.response_store import ResponseStore
from ferrule.server.settings import MOST_STORED_BYTES, Settings
from ferrule.store import catalog, names
from ferrule.store.catalog import Model
from ferrule.store.resolve import locate

_USUAL_KEEP_ALIVE = 300


class Service:
    """Only the command line's models may be paths. They are downloaded and converted here, if need be."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.residents = Residents(settings, self.metrics)
        self.responses = ResponseStore(MOST_STORED_BYTES)
        self.store_turns = anyio.CapacityLimiter(4)  # downloads, uploads and conversions, which hold a thread for long
        self._tokenizing = anyio.CapacityLimiter(4)  # it takes a hundred times a text's size in memory
        self.named = [_titled(locate(model)) for model in settings.models]
        if settings.aliases and not self.named:
            raise Error("--alias gives another name to the first MODEL, so name one.")
        if settings.draft is not None or settings.adapters:
            if not self.named or is_codec(self.named[0]):
                raise Error("--draft, --lora and --control-vector are for the first MODEL, so name a language model.")
            draft = None if settings.draft is None else locate(settings.draft)
            self.residents.extras[self.named[0].path] = {"draft": draft, "adapters": settings.adapters}
        self._own: dict[str, Model] = {}
        for model in self.named + [replace(self.named[0], name=alias) for alias in settings.aliases]:
            if (other := self._own.setdefault(names.key(model.name), model)).files != model.files:
                raise Error(f"{other.path} and {model.path} would both be called {model.name}. Rename one.")

    async def models(self) -> list[Model]:
        stored = [] if self.settings.replicated else await run_in_threadpool(catalog.models)
        return [*self._own.values(), *(model for model in stored if names.key(model.name) not in self._own)]

    def own(self, name: str) -> Model | None:
        """The one of that name on the command line."""
        return self._own.get(names.key(name)) or self._own.get(names.key(name.lower().removesuffix(".gguf")))

    async def find(self, name: str) -> Model:
        """A request may leave the name out if the command line has just one model."""
        if not name:
            if len(self.named) != 1:
                raise Refusal(400, "The request must name a model. /v1/models lists them.", param="model")
            return self.named[0]
        try:
            if self.settings.replicated and not self.own(name):
                raise catalog.NotFound(f"The model {name!r:.100} is not served here.")
            return self.own(name) or await run_in_threadpool(catalog.find, name)
        except catalog.NotFound as error:
            served = ", ".join(model.name for model in self._own.values())
            raise catalog.NotFound(f"{error} This server was started with: {served}." if served else error) from None

    async def load(self, model: Model) -> None:
        kind: Any = Codec if is_codec(model) else LLM
        async with self.use(model, kind):
            pass

    async def tokenizing(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return await anyio.to_thread.run_sync(work, *arguments, limiter=self._tokenizing)

    @contextlib.asynccontextmanager
    async def use(
        self, model: Model, kind: type[Loaded], keep_alive: float | None = None
    ) -> AsyncIterator[Resident[Loaded]]:
        if (usual := self.settings.keep_alive) is None:
            usual = math.inf if any(model.files == each.files for each in self.named) else _USUAL_KEEP_ALIVE
        async with self.residents.use(model, kind, keep_alive, usual) as resident:
            yield resident


def _titled(model: Model) -> Model:
    """A file is known by its name, without the folder, the shard's number and the ending."""
    if model.origin != "path":
        return model
    shard = SHARD_NAME.fullmatch(model.name)
    return replace(model, name=shard["stem"] if shard else re.sub(r"(?i)\.gguf$", "", model.name))


async def _service(connection: HTTPConnection) -> Service:
    return connection.app.state.service


Served = Annotated[Service, Depends(_service)]
