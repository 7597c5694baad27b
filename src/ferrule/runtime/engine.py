"""A compiled model, and the thread that steps it while it has work."""

import threading
from collections.abc import Sequence

from ferrule.backends.protocol import Backend
from ferrule.base.errors import Error
from ferrule.graph.nodes import Graph
from ferrule.runtime.pages import PagePool
from ferrule.runtime.scheduler import Scheduler
from ferrule.runtime.task import Task

_CACHE_SHARE = 0.9  # of the memory that is free once the weights are loaded
IDLE_CACHE_BYTES = 1 << 30  # past this, old prefixes are overwritten before more memory is taken


class Engine:
    """Any thread may submit tasks. They all run on the engine's own, where Ctrl-C cannot leave a step half done."""

    def __init__(self, graph: Graph, backend: Backend, chunk: int) -> None:
        program = backend.compile(graph)
        limit = max(int(backend.free_memory() * _CACHE_SHARE) // graph.page_bytes, 1)
        keep = min(IDLE_CACHE_BYTES // graph.page_bytes, limit // 4)
        self._scheduler: Scheduler | None = Scheduler(program, PagePool(limit, keep, program.copy_page), chunk)
        self._lock = threading.Lock()
        self._arrivals: list[Task] = []
        self._thread: threading.Thread | None = None

    def submit(self, tasks: Sequence[Task]) -> None:
        with self._lock:
            if not self._scheduler:
                raise _closed()
            self._arrivals += tasks
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._work, args=[self._scheduler], name="ferrule", daemon=True)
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
        with self._lock:
            self._scheduler, thread = None, self._thread
        if thread and thread is not threading.current_thread():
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


def _closed() -> Error:
    return Error("The model has been closed.")
