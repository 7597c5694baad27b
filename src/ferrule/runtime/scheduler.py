"""Continuous batching: each step takes the next rows of every running sequence."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ferrule.backends.protocol import Program
from ferrule.base.errors import Error
from ferrule.graph.batch import Batch, Run
from ferrule.layers.vocabulary import TOKENS
from ferrule.runtime.pages import History, PagePool, common_length
from ferrule.runtime.task import Logits, Task

MOST_RUNNING = 64
_ROWS_WORTH_GUESSING = 16  # a step of more rows is bound by arithmetic, so drafts are no longer nearly free


class _Share(NamedTuple):
    """One task's part of a step."""

    task: Task
    known: list[int]
    draft: list[int]
    run: Run


class Scheduler:
    """Not thread-safe. Tasks are served in the order of their arrival, and the newest give way when pages run out."""

    def __init__(self, program: Program, pages: PagePool, chunk: int) -> None:
        self._program, self._pages, self._chunk = program, pages, chunk
        self._waiting: deque[Task] = deque()
        self._running: dict[Task, History] = {}

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    def add(self, task: Task) -> None:
        self._waiting.append(task)

    def step(self) -> None:
        for task in [task for task in self._running if task.cancelled]:
            self._end(task)
        if not (shares := self._plan()):
            return
        tokens = np.array([token for share in shares for token in share.known + share.draft], np.int32)
        logits = self._program.run(Batch([share.run for share in shares]), {TOKENS: tokens})
        for share in shares:
            self._deliver(share, logits[: share.run.outputs])
            logits = logits[share.run.outputs :]

    def abandon(self, error: BaseException) -> None:
        """End every task with this error."""
        for task in list(self._running):
            self._end(task, error)
        while self._waiting:
            self._waiting.popleft().end(error)

    def _plan(self) -> list[_Share]:
        """Only the newest running task can be in the middle of its prompt, so generation never waits behind one."""
        shares: list[_Share] = []
        room, crowded = self._chunk, False
        while room > 0 and (len(shares) < len(self._running) or (not crowded and self._admit())):
            task = list(self._running)[len(shares)]
            if share := self._share(task, room):
                shares.append(share)
                room -= share.run.rows
            elif len(self._running) == 1:
                self._end(task, task.out_of_memory())
            else:
                newest, history = self._running.popitem()
                self._pages.release(history, newest.tokens)
                self._waiting.appendleft(newest)
                crowded = True
        return shares

    def _admit(self) -> bool:
        while self._waiting and ((task := self._waiting[0]).cancelled or not self._pages.could_hold(len(task.tokens))):
            self._waiting.popleft().end(None if task.cancelled else task.out_of_memory())
        if not self._waiting or len(self._running) == MOST_RUNNING:
            return False
        task = self._waiting.popleft()
        self._running[task] = history = self._pages.resume(task.tokens[: task.next_output])
        if task.cached is None:
            task.cached = history.length
        return True

    def _share(self, task: Task, room: int) -> _Share | None:
        """None if there are not enough pages."""
        history = self._running[task]
        known = task.tokens[history.length : history.length + room]
        end = history.length + len(known)
        if not self._pages.reserve(history, end):
            return None
        draft = []
        if end == len(task.tokens):
            draft = task.draft(min(room - len(known), _ROWS_WORTH_GUESSING // len(self._running) - 1))
            draft = draft if self._pages.reserve(history, end + len(draft)) else []
        outputs = max(end - task.next_output, 0) + len(draft)
        run = Run(history.length, len(known) + len(draft), [page.number for page in history.pages], outputs)
        return _Share(task, known, draft, run)

    def _deliver(self, share: _Share, logits: Logits) -> None:
        task, end = share.task, share.run.position + len(share.known)
        try:
            if len(logits):
                task.consume(logits, share.draft)
        except Error as error:
            self._end(task, error)
            return
        self._pages.advance(self._running[task], task.tokens, end + common_length(share.draft, task.tokens[end:]))
        if task.complete:
            self._end(task)

    def _end(self, task: Task, error: BaseException | None = None) -> None:
        self._pages.release(self._running.pop(task), task.tokens)
        task.end(error)
