"""What the engine's thread steps."""

from collections import deque

from ferrule.backends.protocol import Program
from ferrule.runtime.task import Task


class TaskQueue:
    """Not thread-safe. `chunk` is the most rows in a step, and `long_after` is the graph's."""

    def __init__(self, program: Program, chunk: int, long_after: float) -> None:
        self._program, self._chunk, self._long_after = program, chunk, long_after
        self._waiting: deque[Task] = deque()

    @property
    def idle(self) -> bool:
        return not self._waiting

    def add(self, task: Task) -> None:
        self._waiting.append(task)

    def _is_long(self, task: Task) -> bool:
        return len(task.tokens) > self._long_after

    def step(self) -> None:
        raise NotImplementedError

    def abandon(self, error: BaseException) -> None:
        """End every task with this error."""
        while self._waiting:
            self._waiting.popleft().end(error)
