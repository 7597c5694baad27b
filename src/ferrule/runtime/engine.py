"""A compiled model, and the thread that steps it while it has work."""

import atexit
import os
import threading
import weakref
from collections.abc import Sequence

from ferrule.backends.protocol import Backend
from ferrule.base.errors import Error
from ferrule.graph.nodes import Graph
from ferrule.runtime.pages import PagePool
from ferrule.runtime.scheduler import Scheduler
from ferrule.runtime.task import Task

_SPARE_BYTES = 128 << 20  # the cache leaves this much free for activations and logits
IDLE_CACHE_BYTES = 1 << 30  # past this, old prefixes are overwritten before more memory is taken


class Engine:
    """Any thread may submit tasks. They all run on the engine's own, where Ctrl-C cannot leave a step half done."""

    def __init__(self, graph: Graph, backend: Backend, chunk: int) -> None:
        program = backend.compile(graph)

        def room() -> int:
            return max(backend.free_memory() - _SPARE_BYTES, 0) // graph.page_bytes

        pages = PagePool(room, min(IDLE_CACHE_BYTES // graph.page_bytes, room() // 4), program.copy_page)
        self._scheduler: Scheduler | None = Scheduler(program, pages, chunk)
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

    def _work(self, scheduler: Scheduler) -> None:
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


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """No kernel may be running while the interpreter takes its memory apart."""
    for engine in list(_engines):
        engine.close()


def _closed() -> Error:
    return Error("The model has been closed.")
