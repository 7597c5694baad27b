"""Pieces on their way from the engine's thread to one reader, which may be a thread or a coroutine."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from ferrule.runtime.replies import Piece


class Mailbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pieces: list[Piece] = []
        self._closed = False
        self._wake: Callable[[], object] | None = None  # set only while the reader waits
        self.pace = 0.0  # seconds after a take in which only the end wakes the reader
        self._taken = -math.inf

    def put(self, piece: Piece | None) -> None:
        """None says that no more will come."""
        with self._lock:
            if piece is None:
                self._closed = True
            else:
                self._pieces.append(piece)
                if time.monotonic() - self._taken < self.pace:
                    return
            wake, self._wake = self._wake, None
        if wake:
            wake()

    def take(self) -> list[Piece]:
        """All that have come, once there is one. Empty at the end."""
        arrived = threading.Event()
        while (pieces := self._take(arrived.set)) is None:
            arrived.wait(0.5)  # on Windows, Ctrl-C cannot break a wait without a limit
            arrived.clear()
        return pieces

    async def take_async(self) -> list[Piece]:
        import asyncio

        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # a reader whose loop has closed must not fail the whole step
                loop.call_soon_threadsafe(arrived.set)

        while (pieces := self._take(wake)) is None:
            await arrived.wait()
            arrived.clear()
        return pieces

    def _take(self, wake: Callable[[], object]) -> list[Piece] | None:
        with self._lock:
            if not self._pieces and not self._closed:
                self._wake = wake
                return None
            pieces, self._pieces, self._taken = self._pieces, [], time.monotonic()
            return pieces
