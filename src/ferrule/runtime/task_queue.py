"""What the engine's thread steps."""

from collections import deque

from ferrule.backends.protocol import Program
from ferrule.runtime.task import Task


class TaskQueue:
    """Not thread-safe. `chunk` is the most rows in a step."""

    def __init__(self, program: Program, chunk: int) -> None:
        self._program, self._chunk = program, chunk
        self._waiting: deque[Task] = deque()

    @property
    def idle(self) -> bool:
        return not self._waiting

    def add(self, task: Task) -> None:
        self._waiting.append(task)

    def step(self) -> None:
        raise NotImplementedError

    def abandon(self, error: BaseException) -> None:
        """End every task with this error."""
        while self._waiting:
            self._waiting.popleft().end(error)
