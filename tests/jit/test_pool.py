import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ferrule import jit
from ferrule.jit import Launch, Longs, Schedule, Value, i64


@jit.kernel
def count(item: Value, runs: Longs, done: Longs, needed: Value, early: Longs):
    """Notes each run of an item, and each that began before `needed` others were done."""
    early.atomic_add((done.atomic_load() < needed).to(i64))
    with jit.loop(item % 7 * 30):
        (runs + item).atomic_add(0)
    (runs + item).atomic_add(1)
    done.atomic_add(1)


def exercise(pool, seed):
    rng, address = np.random.default_rng(seed), count.address(jit.default_target())
    for _ in range(60):
        sizes = rng.choice([0, 1, 2, 3, 17, 200], (rng.integers(1, 12), 2))
        runs, words = np.zeros((*sizes.shape, 200), np.int64), np.zeros(2, np.int64)
        stages = [
            [
                Launch(
                    address, [runs[s, n].ctypes.data, words.ctypes.data, sizes[:s].sum(), words[1:].ctypes.data], items
                )
                for n, items in enumerate(stage)
            ]
            for s, stage in enumerate(sizes)
        ]
        pool.run(Schedule(stages))
        np.testing.assert_array_equal(runs, np.arange(200) < sizes[..., None])
        assert words[1] == 0
        time.sleep(rng.choice([0, 0.002]))  # long enough for the workers to fall asleep


@pytest.mark.parametrize("threads", [1, 2, 3, 32])
def test_each_item_runs_once_and_after_the_stages_before_it(threads):
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(exercise, [jit.shared_pool(threads)] * 3, range(3)))


def test_idle_workers_fall_asleep():
    pool = jit.shared_pool(2)
    exercise(pool, 0)
    for _ in range(1000):
        if pool._shared[jit.pool._SLEEPERS] == 1:
            return
        time.sleep(0.01)
    pytest.fail("the worker is still spinning")


def test_threads_that_the_system_never_runs_delay_nobody(monkeypatch):
    monkeypatch.setattr(jit.pool.Pool, "_serve", lambda pool, thread: None)
    pool, ended = jit.pool.Pool(8), threading.Event()
    threading.Thread(target=lambda: exercise(pool, 0) or ended.set(), daemon=True).start()
    assert ended.wait(120)
