"""The models in memory. Each loads once, on demand, and goes when it is idle or its room is needed, never in use.

All of this runs on the event loop, so only loading needs a lock.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import anyio

from ferrule.api.codec import Codec
from ferrule.api.llm import LLM
from ferrule.base.machine import free_memory
from ferrule.runtime.devices import open_devices
from ferrule.server.metrics import Metrics
from ferrule.server.settings import Settings
from ferrule.store.catalog import Model, Preset

Loaded = TypeVar("Loaded", LLM, Codec)
Result = TypeVar("Result")

_log = logging.getLogger(__name__)
_WORKING_BYTES = 512 << 20  # beside a model's weights: its first pages of cache, its activations and its tokenizer


class Resident(Generic[Loaded]):
    loaded: Loaded

    def __init__(self, model: Model, parallel: int, keep_alive: float) -> None:
        self.model, self.keep_alive = model, keep_alive
        self.turns = anyio.CapacityLimiter(parallel)  # first come, first served
        self.users, self.last_used = 0, time.time()
        self.loading: asyncio.Task[None]
        self.timer: asyncio.TimerHandle | None = None

    @property
    def expires(self) -> float:
        return (time.time() if self.users else self.last_used) + self.keep_alive

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """On a thread, when its turn comes. Once it has begun, cancelling waits for it."""
        return await anyio.to_thread.run_sync(work, *arguments, limiter=self.turns)


class Residents:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._cards = [each for each in open_devices(settings.device, settings.threads) if not each.shares_memory]
        self._open: dict[object, Resident[Any]] = {}  # those that take new requests, loaded or not yet
        self.extras: dict[Path, dict[str, Any]] = {}  # a draft model and adapters, by the file that they are for
        self.in_memory: list[Resident[Any]] = []
        self._one_at_a_time, self._changed = asyncio.Lock(), asyncio.Event()
        self._closing: set[asyncio.Future[None]] = set()
        # The allocator keeps freed memory for each thread apart, so models that all load on one reuse the same.
        self._loader = ThreadPoolExecutor(1, "loader")
        metrics.loaded.set_function(lambda: len(self.in_memory))

    @contextlib.asynccontextmanager
    async def use(
        self, model: Model, kind: type[Loaded], keep_alive: float | None, usual_keep_alive: float
    ) -> AsyncIterator[Resident[Loaded]]:
        """A `keep_alive` holds until another is given."""
        if not (resident := self._open.get(key := (kind, _weights(model)))):
            resident = self._open[key] = Resident(model, self._settings.parallel, usual_keep_alive)
            resident.loading = asyncio.create_task(self._load(resident, kind))
            resident.loading.add_done_callback(asyncio.Task.exception)  # it may fail after all have left
        resident.model, resident.users = model, resident.users + 1
        resident.keep_alive = resident.keep_alive if keep_alive is None else keep_alive
        try:
            await asyncio.shield(resident.loading)
            yield resident
        finally:
            resident.users, resident.last_used = resident.users - 1, time.time()
            self._review(resident)

    def unload(self, model: Model) -> None:
        """As soon as its requests have ended."""
        for resident in list(self._open.values()):
            if _weights(resident.model) == _weights(model):
                resident.keep_alive = 0
                self._review(resident)

    async def _load(self, resident: Resident[Any], kind: type[LLM | Codec]) -> None:
        try:
            async with self._one_at_a_time:
                await self._make_room(resident)
                if not resident.users:
                    return self._retire(resident)
                started = time.perf_counter()
                resident.loaded = await asyncio.wrap_future(self._loader.submit(self._opened, resident.model, kind))
                self.in_memory.append(resident)
        except Exception:
            self._retire(resident)
            raise
        _log.info("Loaded %s in %.1f s.", resident.model.name, time.perf_counter() - started)
        self._metrics.loads.labels(resident.model.name).inc()
        return self._review(resident)

    def _opened(self, model: Model, kind: type[LLM | Codec]) -> LLM | Codec:
        settings = self._settings
        if kind is Codec:
            return Codec(model, settings.device, settings.threads)
        # Names that share weights share a batch and a cache, so each request brings its own name's preset.
        bare = replace(model, preset=Preset(template=model.preset.template, renderer=model.preset.renderer))
        place, extras = (settings.device, settings.threads, settings.context), self.extras.get(model.path, {})
        return LLM(bare, *place, cache_type=settings.cache_type, idle_tokens=settings.idle_tokens, **extras)

    async def _make_room(self, newcomer: Resident[Any]) -> None:
        """An idle model goes first. A busy one takes no more requests, which queue behind the newcomer."""
        while newcomer.users:
            if self._closing:
                await asyncio.wait(self._closing)
                continue
            fits = self._fits(newcomer.model)
            if not self.in_memory or (fits and len(self.in_memory) < (self._settings.max_loaded or math.inf)):
                return
            leaving = min(self.in_memory, key=lambda each: (each.users > 0, each in self._open.values(), each.expires))
            self._retire(leaving)
            if leaving.users:
                self._changed.clear()
                await self._changed.wait()

    def _fits(self, model: Model) -> bool:
        """Where devices have memory of their own, it has to fit on those, or it would spill to the CPU."""
        if not self._cards:
            return model.size + _WORKING_BYTES <= free_memory()
        room = sum(card.free_memory() for card in self._cards)
        return model.size + _WORKING_BYTES <= room and free_memory() >= _WORKING_BYTES

    def _retire(self, resident: Resident[Any]) -> None:
        self._open = {key: each for key, each in self._open.items() if each is not resident}
        self._review(resident)

    def _review(self, resident: Resident[Any]) -> None:
        """After any change: close it, or set when it will go."""
        if resident.timer:
            resident.timer.cancel()
            resident.timer = None
        if resident.users:
            return
        self._changed.set()
        if resident not in self.in_memory:
            return
        if resident not in self._open.values():
            self.in_memory.remove(resident)
            self._closing.add(closing := asyncio.wrap_future(self._loader.submit(_close, [resident.loaded])))
            closing.add_done_callback(self._closing.remove)
            del resident.loaded
            _log.info("Unloaded %s.", resident.model.name)
        elif not resident.keep_alive:
            self._retire(resident)
        elif resident.keep_alive < math.inf:
            resident.timer = asyncio.get_running_loop().call_later(resident.keep_alive, self._retire, resident)


def _close(held: list[LLM | Codec]) -> None:
    held.pop().close()
    gc.collect()  # a graph and a tokenizer are large, and would wait long for a collection


def _weights(model: Model) -> Hashable:
    return *model.files, *model.adapters, model.size, model.preset.template, model.preset.renderer
