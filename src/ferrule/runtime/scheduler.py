"""Continuous batching: each step takes the next rows of every running sequence."""

import math
import time
from itertools import islice
from typing import NamedTuple

import numpy as np

from ferrule.backends.protocol import Program, ShortlistingProgram
from ferrule.base.errors import Error
from ferrule.graph.batch import Batch, Run, Snapshot
from ferrule.graph.ops import PAGE_TOKENS
from ferrule.layers.vocabulary import POSITIONS, TOKENS
from ferrule.runtime.draft_model import DraftModel
from ferrule.runtime.pages import History, PagePool, common_length
from ferrule.runtime.slots import Slots
from ferrule.runtime.task import Logits, Task
from ferrule.runtime.task_queue import TaskQueue

MOST_RUNNING = 64
_MOST_OUTPUTS = 128  # of one run: a row of logits can take a megabyte
_ROWS_WORTH_GUESSING = 16  # a step of more rows is bound by arithmetic, so drafts are no longer nearly free
# Where later requests tend to turn off from a prompt, in tokens before its end. A chat's next turn often spells the
# opening of this reply differently, and a long text is asked another question.
_TURNINGS = 16, 640
# A step that several tasks wait for takes about so long, if that leaves it enough rows to share its weights well.
_SHARED_SECONDS, _LEAST_SHARED_ROWS = 0.3, 128
WORTH_A_SNAPSHOT = 16  # tokens: a hybrid reads fewer again


class _Share(NamedTuple):
    """One task's part of a step."""

    task: Task
    known: list[int]
    draft: list[int]
    run: Run


def _shortlist(shares: list[_Share]) -> int:
    """How many candidates serve every task, or 0."""
    counts = [share.task.shortlist(len(share.draft)) or 0 for share in shares if share.run.outputs]
    return max(counts, default=0) if all(counts) else 0


class Scheduler(TaskQueue):
    """Tasks are served in the order of their arrival, and the newest give way when pages run out.

    A prompt that needs several more steps leaves up to half of each to replies and to much shorter prompts behind it.
    """

    def __init__(
        self,
        program: Program,
        pages: PagePool,
        chunk: int,
        slots: Slots | None = None,
        long_after: float = math.inf,
        draft_model: DraftModel | None = None,
    ) -> None:
        super().__init__(program, chunk, long_after)
        self._pages, self._slots, self._draft_model = pages, slots, draft_model
        self._shortlists = program.shortlists if isinstance(program, ShortlistingProgram) else None
        self._running: dict[Task, History] = {}
        self._shared_chunk = min(chunk, _LEAST_SHARED_ROWS)

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    def step(self) -> None:
        for task in [task for task in self._running if task.cancelled]:
            self._end(task)
        if not (shares := self._plan()):
            return
        start, batch = time.perf_counter(), Batch([share.run for share in shares])
        tokens = np.array([token for share in shares for token in share.known + share.draft], np.int32)
        inputs = {TOKENS: tokens, POSITIONS: batch.positions().astype(np.int32)}
        if self._shortlists and (count := _shortlist(shares)):
            logits = self._shortlists(batch, inputs, count)
        else:
            logits = self._program.run(batch, inputs)
        for share in shares:
            self._deliver(share, logits[: share.run.outputs])
            logits = logits[share.run.outputs :]
        seconds = time.perf_counter() - start
        if len(tokens) >= _LEAST_SHARED_ROWS:  # in whole multiples, since each new size of step has to be prepared
            multiples = int(len(tokens) / seconds * _SHARED_SECONDS / _LEAST_SHARED_ROWS)
            self._shared_chunk = min(max(multiples, 1) * _LEAST_SHARED_ROWS, self._chunk)
        if self._draft_model:
            self._draft_model.settle(seconds, len(shares), len(tokens))

    def abandon(self, error: BaseException) -> None:
        for task in list(self._running):
            self._end(task, error)
        super().abandon(error)

    def _plan(self) -> list[_Share]:
        shares: list[_Share] = []
        room = self._chunk if len(self._running) + len(self._waiting) == 1 else self._shared_chunk
        crowded = overtaken = False
        while room > 0 and (len(shares) < len(self._running) or (not crowded and not overtaken and self._admit())):
            task, *behind = list(self._running)[len(shares) :]
            if (left := self._left(task)) > room and not crowded:
                while left > 2 * room > 4 * sum(map(self._left, behind)) and self._admit_ahead_of(task):
                    behind.append(next(reversed(self._running)))
                overtaken = True
            spared = min(sum(map(self._left, behind)), room // 2) if left > room - len(behind) else 0
            if share := self._share(task, room - spared):
                shares.append(share)
                room -= share.run.rows
            elif len(self._running) == 1:
                self._end(task, task.out_of_memory())
            else:
                self._set_back(next(reversed(self._running)))
                crowded = True
        return shares

    def _left(self, task: Task) -> int:
        return len(task.tokens) - self._running[task].length

    def _admit_ahead_of(self, long: Task) -> bool:
        """The first waiting task with under half as much to read, unless it is about to find more of that cached."""
        for task in islice(self._waiting, MOST_RUNNING):
            if task.cancelled or task.cached is not None or not self._pages.could_hold(len(task.tokens)):
                continue
            known = self._pages.known(task.tokens, self._is_long(task))
            coming = slice(known, known + PAGE_TOKENS)
            if 2 * (len(task.tokens) - known) < self._left(long) and task.tokens[coming] != long.tokens[coming]:
                self._waiting.remove(task)
                self._waiting.appendleft(task)
                return self._admit()
        return False

    def _admit(self) -> bool:
        while self._waiting and ((task := self._waiting[0]).cancelled or not self._pages.could_hold(len(task.tokens))):
            self._waiting.popleft().end(None if task.cancelled else task.out_of_memory())
        if not self._waiting or len(self._running) == MOST_RUNNING:
            return False
        task = self._waiting.popleft()
        reusable = task.tokens[: task.next_output]
        choices = self._slots.lengths(reusable) if self._slots else None
        self._running[task] = history = self._pages.resume(reusable, choices, self._is_long(task))
        turnings = (len(task.tokens) - back for back in _TURNINGS)
        history.marks += [mark for mark in turnings if mark >= history.length + WORTH_A_SNAPSHOT] + [task.resumed_at]
        if self._slots:
            history.slot = self._slots.start(task.tokens[: history.length])
        if task.cached is None:
            task.cached = history.length
        return True

    def _share(self, task: Task, room: int) -> _Share | None:
        """None if there is not enough memory."""
        history = self._running[task]
        start = history.length
        marks = sorted({mark for mark in history.marks if mark > start}) if self._slots else []
        end = min(len(task.tokens), start + room, *(mark - 1 for mark in marks[1:]))  # a run has one snapshot
        end = min(end, max(start, task.next_output) + _MOST_OUTPUTS)
        if (self._slots and history.slot is None) or not self._pages.reserve(history, end):
            return None
        mark, draft = marks[0] if marks and marks[0] <= end else None, []
        if end == len(task.tokens) and not mark:
            last = start + room if history.long else int(min(start + room, self._long_after))
            most = min(last - end, _ROWS_WORTH_GUESSING // len(self._running) - 1)
            draft = task.draft(most, self._draft_model.guess if self._draft_model else None)
            draft = draft if self._pages.reserve(history, end + len(draft)) else []
        snapshot = None
        if self._slots and (mark or draft):  # a wrong draft has to be taken back
            history.spare_slot = self._slots.stock.take()
            snapshot = None if history.spare_slot is None else Snapshot((mark or end) - start, history.spare_slot)
            draft = draft if snapshot else []
        rows, outputs = end - start + len(draft), max(end - task.next_output, 0) + len(draft)
        pages, windows = [page.number for page in history.pages], (history.window_parts, history.first_window_page)
        run = Run(start, rows, pages, outputs, *windows, history.slot or 0, snapshot, history.long)
        return _Share(task, task.tokens[start:end], draft, run)

    def _deliver(self, share: _Share, logits: Logits) -> None:
        task, run, history = share.task, share.run, self._running[share.task]
        try:
            if len(logits):
                task.consume(logits, share.draft)
        except Error as error:
            self._end(task, error)
            return
        end = run.position + len(share.known)
        right = common_length(share.draft, task.tokens[end:])
        if self._slots and run.snapshot:
            if not share.draft:
                self._slots.keep(run.snapshot.slot, task.tokens[: run.position + run.snapshot.rows])
            elif right == len(share.draft):
                self._slots.free(run.snapshot.slot)
            else:  # the tokens that were right are run again with the next
                self._slots.free(history.slot)
                history.slot, right = run.snapshot.slot, 0
            history.spare_slot = None
        self._pages.advance(history, task.tokens, end + right)
        if task.complete:
            self._end(task)
        elif self._is_long(task) != history.long:
            self._set_back(task)

    def _set_back(self, task: Task) -> None:
        self._release(task)
        self._waiting.appendleft(task)

    def _end(self, task: Task, error: BaseException | None = None) -> None:
        self._release(task, in_step=error is not None)
        task.end(error)

    def _release(self, task: Task, *, in_step: bool = False) -> None:
        """In the middle of a step, its slot may have seen more tokens than its history says."""
        history = self._running.pop(task)
        if self._slots and history.slot is not None:
            self._slots.free(history.spare_slot)
            if in_step or history.length < WORTH_A_SNAPSHOT:
                self._slots.free(history.slot)
            else:
                self._slots.keep(history.slot, task.tokens[: history.length])
        self._pages.release(history, task.tokens)
