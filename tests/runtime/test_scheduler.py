"""The scheduler and its pages, on a stand-in model whose every output depends on the whole cached history."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule
from ferrule.graph.ops import PAGE_TOKENS, Store
from ferrule.runtime.pages import PagePool
from ferrule.runtime.scheduler import Scheduler
from ferrule.runtime.slots import Slots
from ferrule.runtime.stock import Allowance
from ferrule.runtime.task import Task


def successor(history):
    return zlib.crc32(bytes(history)) % 3


class HashingProgram:
    """It also checks that window pages and slots hold what its pages do."""

    def __init__(self, window, recurrent):
        self.pieces, self.rows, self._window, self._recurrent = {}, 0, window, recurrent

    def copy(self, store, source, destination):
        self.pieces[store, destination] = list(self.pieces[store, source])

    def _read(self, run, store):
        first, numbers = run.pages_in(store)
        return [None] * first * PAGE_TOKENS + [
            token for page in numbers for token in self.pieces.get((store, page), ())
        ]

    def run(self, batch, inputs):
        results = []
        for run, start in zip(batch.runs, batch.starts, strict=True):
            tokens = inputs["tokens"][start : start + run.rows].tolist()
            for store in (Store.PAGES, Store.WINDOW_PAGES)[: 1 + bool(self._window)]:
                first, numbers = run.pages_in(store)
                for position, token in enumerate(tokens, run.position):
                    page = self.pieces.setdefault(
                        (store, numbers[position // PAGE_TOKENS - first]), [255] * PAGE_TOKENS
                    )
                    page[position % PAGE_TOKENS] = token
            if self._recurrent:
                seen = self.pieces[Store.SLOTS, run.slot] if run.position else []
                for rows, slot in filter(None, (run.snapshot, (run.rows, run.slot))):
                    self.pieces[Store.SLOTS, slot] = seen + tokens[:rows]
            self.rows += run.rows
        for run in batch.runs:  # after every store, as in a real pass
            end, history = run.position + run.rows, self._read(run, Store.PAGES)
            if self._window:
                sight = slice(max(run.position + 1 - self._window, 0), end)
                assert self._read(run, Store.WINDOW_PAGES)[sight] == history[sight]
            assert not self._recurrent or self.pieces[Store.SLOTS, run.slot] == history[:end]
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

    def draft(self, room, model=None):
        return [0] * min(room, 3)

    def consume(self, logits, draft):
        for token, guess in zip(logits.tolist(), [*draft, None], strict=True):
            self.tokens.append(token)
            if token != guess or self.complete:
                break
        self.next_output = len(self.tokens) - 1


def setup(limit=100, keep=100, chunk=512, window=0, recurrent=False):
    program = HashingProgram(window, recurrent)
    allowances = [Allowance(lambda index=index: limit - stocks[index].created, keep) for index in range(3)]
    pool, slots = PagePool(allowances[0], program.copy, window, allowances[1]), Slots(allowances[2], program.copy)
    stocks = pool.pages, pool.window_parts, slots.stock
    return program, stocks, Scheduler(program, pool, chunk, slots if recurrent else None)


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
@pytest.mark.parametrize(("window", "recurrent"), [(0, False), (1, False), (70, False), (0, True), (70, True)])
def test_any_traffic_gives_each_task_its_own_result_and_frees_everything(
    window, recurrent, actions, limit, keep, chunk
):
    (_, stocks, scheduler), tasks = setup(limit, keep, chunk, window, recurrent), []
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
    for stock in stocks:
        assert len(stock.idle) + len(set(stock.blank)) == stock.created <= limit


def test_a_prefix_is_computed_once_to_the_token():
    program, _, scheduler = setup()
    finish(scheduler, Extend([1] * 200, 1))
    program.rows, task = 0, Extend([1] * 150 + [2] * 10, 1)
    finish(scheduler, task)
    assert (task.cached, program.rows) == (150, 10 + len(task.draft(3)))


def test_old_prefixes_are_overwritten_before_more_memory_is_taken():
    _, (pages, *_), scheduler = setup(keep=4)
    for token in range(50):
        finish(scheduler, Extend([token] * 100, 1))
    assert pages.created <= 4 + 2


def test_layers_with_a_window_keep_only_that():
    _, (pages, window_parts, _), scheduler = setup(limit=1000, keep=1000, chunk=128, window=128)
    finish(scheduler, Extend([1] * 20_000, 1))
    assert pages.created > 300 and window_parts.created < 20


@pytest.mark.parametrize("state", [{"window": 70}, {"recurrent": True}], ids=str)
def test_a_chats_next_turn_does_not_read_its_history_again(state):
    _, _, scheduler = setup(**state)
    finish(scheduler, first := Extend([1] * 1000 + [2] * 5, 500))
    finish(scheduler, continued := Extend([*first.tokens, 1, 1], 1))
    assert continued.cached >= len(first.tokens) - 5
    finish(scheduler, respelled := Extend([1] * 1000 + [3] * 200, 1))  # as when a template drops the reasoning
    assert respelled.cached >= 1000 - 16


@pytest.mark.parametrize("state", [{"window": 70}, {"recurrent": True}], ids=str)
def test_a_shared_opening_is_kept_once_two_requests_have_parted_there(state):
    _, _, scheduler = setup(limit=1000, **state)
    for token in (2, 3, 4):
        finish(scheduler, task := Extend([1] * 300 + [token] * 2000, 1))
    assert task.cached == 300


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


def test_a_short_request_does_not_wait_for_a_long_prompt_which_still_gets_half_of_each_step():
    program, _, scheduler = setup(chunk=20)
    long, twin, short = Extend([2] * 1000, 1), Extend([2] * 1000 + [1], 1), Extend([1] * 30, 3)
    scheduler.add(long), scheduler.step(), scheduler.add(twin), scheduler.add(short)
    for _ in range(6):
        scheduler.step()
    assert short.tokens == short.expected and scheduler._running[long].length >= 20 + 6 * 10
    finish(scheduler)
    assert twin.cached >= 960 and program.rows < 1100


def test_overtaking_does_not_read_a_shared_opening_twice():
    program, _, scheduler = setup(limit=200, chunk=100)
    long, left, twin, part = (Extend([2] * shared + [1] * 9, 1) for shared in (4000, 0, 4000, 1500))
    left.cancel()
    finish(scheduler, long, left, twin, part)
    assert part.cached >= 1500 - PAGE_TOKENS and program.rows < 4200


def test_a_task_that_cannot_fit_fails_alone():
    program, _, scheduler = setup(limit=2, chunk=16)
    large, small = Extend([1] * 200, 1), Extend([2] * 20, 3)
    finish(scheduler, large, small)
    assert isinstance(large.error, ferrule.Error) and "200 tokens" in str(large.error) and program.rows < 40
    assert small.tokens == small.expected
