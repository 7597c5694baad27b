"""A checked request for one reply."""

from collections.abc import AsyncGenerator, Generator

from ferrule.base.errors import Error
from ferrule.runtime.engine import Engine
from ferrule.runtime.generation import Generation
from ferrule.runtime.replies import Piece, joined


class Request:
    """From `LLM.prepare`. It starts when it is first read, with `for` or `async for`, and can be read once.

    Closing or dropping the iterator cancels it. A request that was cancelled ends with no finish reason.
    """

    def __init__(self, engine: Engine, task: Generation) -> None:
        self.prompt_ids = list(task.tokens)
        self.truncated_tokens = task.truncated
        self._engine, self._task = engine, task
        self._started = self._read = False

    def start(self) -> None:
        """Join the queue now, as several requests do that are read one after another."""
        if not self._started:
            self._started = True
            self._engine.submit([self._task])

    def pace(self, seconds: float) -> None:
        """Let pieces gather for this long between two reads, which take time from the model. The end never waits."""
        self._task.mailbox.pace = seconds

    def cancel(self) -> None:
        """From any thread. It takes effect before the next step."""
        self._task.cancel()

    def __iter__(self) -> Generator[Piece, None, None]:
        self._open()
        try:
            while pieces := self._task.mailbox.take():
                yield from pieces
            self._task.wait()
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncGenerator[Piece, None]:
        """No thread waits for it. Pieces that came while the reader was busy are joined into one."""
        self._open()
        try:
            while pieces := await self._task.mailbox.take_async():
                yield joined(pieces)
            self._task.wait()
        finally:
            self.cancel()

    def _open(self) -> None:
        if self._read:
            raise Error("A request can be read only once. Prepare another.")
        self._read = True
        self.start()
