"""A compiled model, and the thread that steps it while it has work."""

import atexit
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from ferrule.base.errors import Error
from ferrule.graph.ops import PAGE_TOKENS, Store
from ferrule.runtime.draft_model import DraftModel
from ferrule.runtime.pages import PagePool
from ferrule.runtime.placement.parts import Placement
from ferrule.runtime.scheduler import MOST_RUNNING, Scheduler
from ferrule.runtime.slots import Slots
from ferrule.runtime.stock import Allowance, Stock
from ferrule.runtime.task import Task
from ferrule.runtime.task_queue import TaskQueue
from ferrule.runtime.whole_texts import WholeTexts

IDLE_CACHE_BYTES = 1 << 30  # past this, old prefixes are overwritten before more memory is taken
IDLE_TOKENS = 1 << 20  # and past this
_MOST_SNAPSHOTS = 2 * MOST_RUNNING


class Engine:
    """Any thread may submit tasks. They all run on the engine's own, where Ctrl-C cannot leave a step half done."""

    def __init__(
        self, placement: Placement, chunk: int, draft_model: DraftModel | None = None, idle_tokens: int = IDLE_TOKENS
    ) -> None:
        self._scheduler: TaskQueue | None = scheduler_for(placement, chunk, IDLE_CACHE_BYTES, draft_model, idle_tokens)
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._arrivals: list[Task] = []
        self._thread: threading.Thread | None = None
        _engines.add(self)

    def submit(self, tasks: Sequence[Task]) -> None:
        if self._process != os.getpid():
            if self._arrivals or (self._scheduler and not self._scheduler.idle):
                raise Error("This process was forked while the model was working. Load the model after forking.")
            self._process, self._lock, self._thread = os.getpid(), threading.Lock(), None
        with self._lock:
            if not (scheduler := self._scheduler):
                raise _closed()
            self._arrivals += tasks
            if not self._thread:
                self._thread = threading.Thread(target=self._work, args=[scheduler], name="ferrule", daemon=True)
                self._thread.start()

    def run(self, tasks: Sequence[Task]) -> None:
        """Wait for them all. If one fails or the wait is interrupted, the others are cancelled."""
        try:
            self.submit(tasks)
            for task in tasks:
                task.wait()
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        """Fail what is unfinished, and give the memory back."""
        self._scheduler = None
        if self._process == os.getpid():
            with self._lock:
                thread = self._thread
            if thread:
                thread.join()

    def _work(self, scheduler: TaskQueue) -> None:
        while True:
            with self._lock:
                for task in self._arrivals:
                    scheduler.add(task)
                self._arrivals.clear()
                if not self._scheduler:
                    scheduler.abandon(_closed())
                if scheduler.idle:
                    self._thread = None
                    return
            try:
                scheduler.step()
            except Exception as error:  # raised again in each thread that waits
                scheduler.abandon(error)


def scheduler_for(
    placement: Placement,
    chunk: int,
    idle_bytes: int,
    draft_model: DraftModel | None = None,
    idle_tokens: int = IDLE_TOKENS,
) -> TaskQueue:
    graph, program, sizes = placement.graph, placement.compile(), placement.graph.piece_bytes
    if graph.needs_whole_sequences:
        return WholeTexts(program, chunk, graph.long_after)

    stocks = weakref.WeakValueDictionary[Store, Stock[Any]]()  # a cycle would keep the program past its closing

    def created(store: Store) -> int:
        return stocks[store].created if store in stocks else 0

    def allowance(store: Store, most_idle: int = IDLE_TOKENS // PAGE_TOKENS) -> Allowance:
        room, size = placement.room(store, created), sizes.get(store, 1)
        return Allowance(room, min(idle_bytes // size // len(sizes), room() // 4 // len(sizes), most_idle))

    def copy(store: Store, source: int, destination: int) -> None:
        if store in sizes:
            program.copy(store, source, destination)

    pages = PagePool(
        allowance(Store.PAGES, idle_tokens // PAGE_TOKENS), copy, graph.window, allowance(Store.WINDOW_PAGES)
    )
    slots = Slots(allowance(Store.SLOTS, _MOST_SNAPSHOTS), copy) if Store.SLOTS in sizes else None
    stocks.update({Store.PAGES: pages.pages, Store.WINDOW_PAGES: pages.window_parts})
    if slots:
        stocks[Store.SLOTS] = slots.stock
    return Scheduler(program, pages, chunk, slots, graph.long_after, draft_model)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """No kernel may be running while the interpreter takes its memory apart."""
    for engine in list(_engines):
        engine.close()


def _closed() -> Error:
    return Error("The model has been closed.")
