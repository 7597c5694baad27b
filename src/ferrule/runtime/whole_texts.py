"""Batching for models that must see a text all at once, and give one result for it. They keep nothing between steps."""

import numpy as np

from ferrule.base.errors import Error
from ferrule.graph.batch import Batch, Run
from ferrule.graph.ops import PAGE_TOKENS
from ferrule.layers.vocabulary import POSITIONS, SEGMENTS, TOKENS
from ferrule.runtime.scheduler import MOST_RUNNING
from ferrule.runtime.task import Task
from ferrule.runtime.task_queue import TaskQueue


class WholeTexts(TaskQueue):
    """A text that is longer than a chunk has a step to itself."""

    def step(self) -> None:
        while self._waiting and self._waiting[0].cancelled:
            self._waiting.popleft().end()
        tasks, runs, room, used = list[Task](), list[Run](), self._chunk, 0
        for task in self._waiting:
            if runs and (len(task.tokens) > room or len(runs) == MOST_RUNNING):
                break
            pages = range(used, used := used - (-len(task.tokens) // PAGE_TOKENS))
            runs.append(Run(0, len(task.tokens), pages, 1, pages, slot=len(runs), long=self._is_long(task)))
            tasks.append(task)
            room -= len(task.tokens)
        if not tasks:
            return
        positions = (batch := Batch(runs)).positions().astype(np.int32)
        second_starts = np.repeat([task.second_text or len(task.tokens) for task in tasks], [run.rows for run in runs])
        tokens = np.array([token for task in tasks for token in task.tokens], np.int32)
        inputs = {TOKENS: tokens, POSITIONS: positions, SEGMENTS: (positions >= second_starts).astype(np.int32)}
        for result in self._program.run(batch, inputs):
            try:
                self._waiting[0].consume(result[None], [])
            except Error as error:
                self._waiting.popleft().end(error)
            else:
                self._waiting.popleft().end()
