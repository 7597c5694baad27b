"""The scheduler and its pages, on a stand-in model whose every output depends on the whole cached history."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule
from ferrule.graph.ops import PAGE_TOKENS
from ferrule.runtime.pages import PagePool
from ferrule.runtime.scheduler import Scheduler
from ferrule.runtime.task import Task


def successor(history):
    return zlib.crc32(bytes(history)) % 3


class HashingProgram:
    def __init__(self):
        self.pages, self.rows = {}, 0

    def copy_page(self, source, destination):
        self.pages[destination] = list(self.pages[source])

    def run(self, batch, inputs):
        tokens, results = iter(inputs["tokens"].tolist()), []
        for run in batch.runs:
            for position in range(run.position, run.position + run.rows):
                page = self.pages.setdefault(run.pages[position // PAGE_TOKENS], [255] * PAGE_TOKENS)
                page[position % PAGE_TOKENS] = next(tokens)
            self.rows += run.rows
        for run in batch.runs:  # after every store, as in a real pass
            end, history = run.position + run.rows, [token for page in run.pages for token in self.pages.get(page, ())]
            results += [successor(history[: position + 1]) for position in range(end - run.outputs, end)]
        return np.array(results)


class Extend(Task):
    """Adds `count` tokens, guessing that they are zeros."""

    def __init__(self, prompt, count):
        super().__init__(list(prompt), len(prompt) - 1)
        self.expected = list(prompt)
        for _ in range(count):
            self.expected.append(successor(self.expected))

    @property
    def complete(self):
        return len(self.tokens) == len(self.expected)

    def draft(self, room):
        return [0] * min(room, 3)

    def consume(self, logits, draft):
        for token, guess in zip(logits.tolist(), [*draft, None], strict=True):
            self.tokens.append(token)
            if token != guess or self.complete:
                break
        self.next_output = len(self.tokens) - 1


def setup(limit=100, keep=100, chunk=512):
    program = HashingProgram()
    pool = PagePool(lambda: limit - pool.created, keep, program.copy_page)
    return program, pool, Scheduler(program, pool, chunk)


def finish(scheduler, *tasks):
    for task in tasks:
        scheduler.add(task)
    for _ in range(10_000):
        if scheduler.idle:
            return
        scheduler.step()
    pytest.fail("the scheduler makes no progress")


REQUESTS = st.tuples(st.integers(0, 150), st.integers(1, 70), st.integers(1, 3), st.integers(1, 70))
ACTIONS = st.lists(REQUESTS | st.sampled_from(["step", "steps", "cancel", "continue"]), max_size=25)


@settings(max_examples=300)
@given(ACTIONS, st.integers(6, 12), st.integers(0, 8), st.sampled_from([5, 64, 100, 512]))
def test_any_traffic_gives_each_task_its_own_result_and_frees_every_page(actions, limit, keep, chunk):
    (_, pool, scheduler), tasks = setup(limit, keep, chunk), []
    for action in actions:
        if isinstance(action, tuple):
            shared, own, token, count = action
            tasks.append(Extend([0] * shared + [token] * own, count))
            scheduler.add(tasks[-1])
        elif action == "cancel" and tasks:
            tasks[len(tasks) // 2].cancel()
        elif action == "continue" and tasks:
            tasks.append(Extend([*tasks[-1].tokens[:300], 1], 5))
            scheduler.add(tasks[-1])
        for _ in range({"step": 1, "steps": 40}.get(action, 0)):
            scheduler.step()
    finish(scheduler)
    for task in tasks:
        assert task.ended.is_set() and task.error is None
        assert task.tokens == task.expected[: len(task.tokens)] and (task.complete or task.cancelled)
    assert len(pool._idle) + len(pool._blank) == pool.created <= limit


def test_a_prefix_is_computed_once_to_the_token():
    program, _, scheduler = setup()
    finish(scheduler, Extend([1] * 200, 1))
    program.rows, task = 0, Extend([1] * 150 + [2] * 10, 1)
    finish(scheduler, task)
    assert (task.cached, program.rows) == (150, 10 + len(task.draft(3)))


def test_old_prefixes_are_overwritten_before_more_memory_is_taken():
    _, pool, scheduler = setup(keep=4)
    for token in range(50):
        finish(scheduler, Extend([token] * 100, 1))
    assert pool.created <= 4 + 2


def test_a_cancelled_task_takes_no_further_step():
    program, _, scheduler = setup(chunk=10)
    running, queued = Extend([1] * 100, 5), Extend([2] * 100, 5)
    scheduler.add(running), scheduler.add(queued), scheduler.step()
    running.cancel(), queued.cancel(), scheduler.step()
    assert scheduler.idle and program.rows == 10 and running.ended.is_set() and queued.ended.is_set()


def test_generation_goes_on_while_a_long_prompt_is_read():
    _, _, scheduler = setup(chunk=20)
    short, long = Extend([1], 8), Extend([2] * 1000, 1)
    scheduler.add(short), scheduler.add(long)
    for _ in range(8):
        scheduler.step()
    assert short.complete and not long.complete


def test_a_task_that_cannot_fit_fails_alone():
    program, _, scheduler = setup(limit=2, chunk=16)
    large, small = Extend([1] * 200, 1), Extend([2] * 20, 3)
    finish(scheduler, large, small)
    assert isinstance(large.error, ferrule.Error) and "200 tokens" in str(large.error) and program.rows < 40
    assert small.tokens == small.expected
