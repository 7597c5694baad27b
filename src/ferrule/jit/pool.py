"""Threads that walk a table of kernels with no Python in between.

A schedule is a row of stages. A stage's items may run in any order, and all end before the next stage begins. Each
thread starts on its own share of a stage, so that it reads one stretch of memory, and then takes what is left from the
far end of the others' shares. Threads wait for items, never for each other: one that the system has put aside delays
nobody unless it holds an item.

Items are numbered on from one run to the next, so no counter is ever reset, and a thread that is still walking an
earlier run finds nothing to claim.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ferrule.base.machine import usable_cores
from ferrule.base.memory import allocate
from ferrule.jit.compiler import kernel
from ferrule.jit.control import Variable, call, loop, repeat_while, when
from ferrule.jit.functions import maximum, minimum
from ferrule.jit.memory import SCRATCH_BYTES, Longs, Pointer
from ferrule.jit.targets import TARGETS
from ferrule.jit.tracing import target
from ferrule.jit.values import Index, Value, i32, i64

MOST_LAUNCHES = 1 << 16
_SPINS_BEFORE_TAKING = 12  # about half a microsecond, in which the owner of a small item has claimed it
_SPINS_BEFORE_SLEEP = 10_000  # about half a millisecond, which covers the Python between two tokens

# The shared words. Those that different threads write are 128 bytes apart.
_LINE = 16
_END, _FIRST, _STAGES, _STAGE_TABLE, _LAUNCH_TABLE = range(5)
_THREADS, _SPINS, _ACQUIRE, _RELEASE = range(_LINE, _LINE + 4)
_DONE, _SLEEPERS, _SEATS = 2 * _LINE, 3 * _LINE, 4 * _LINE
_CLAIMED, _TAKEN, _ASLEEP, _LOCK, _SCRATCH = range(5)  # of each thread's seat


class Launch(NamedTuple):
    kernel: int  # its address
    arguments: Sequence[int]
    items: int
    wave: int = 0  # if set, the items run so many at a time, in order, as if each wave were a stage


class Schedule:
    """Stages of launches, laid out for the threads to read."""

    def __init__(self, stages: Sequence[Sequence[Launch]]) -> None:
        busy = [kept for stage in stages for part in _apart(stage) if (kept := [each for each in part if each.items])]
        launches = [launch for stage in busy for launch in stage]
        self._arguments = np.array([word for launch in launches for word in launch.arguments], np.int64)
        starts = np.cumsum([0, *(len(launch.arguments) for launch in launches)])
        first_items = np.cumsum([0, *(launch.items for launch in launches)])
        first_launches = np.cumsum([0, *map(len, busy)])
        kernels = [*(launch.kernel for launch in launches), 0]
        # Both tables end in a row that only closes the one before.
        self.launches = np.stack([first_items, kernels, self._arguments.ctypes.data + 8 * starts], axis=1).ravel()
        self.items = int(first_items[-1])
        rows = [
            (item, launch)
            for stage, (launch, following) in zip(busy, pairwise(first_launches.tolist()), strict=True)
            for item in range(first_items[launch], first_items[following], stage[0].wave or self.items)
        ]
        self.stages = np.array([*rows, (self.items, len(launches))], np.int64).ravel()
        assert max(len(launches), len(rows)) < MOST_LAUNCHES


def _apart(stage: Sequence[Launch]) -> list[list[Launch]]:
    """A launch in waves shares its stages with no other."""
    return [[each for each in stage if not each.wave], *([each] for each in stage if each.wave)]


def _seat(shared: Pointer, thread: Index) -> Pointer:
    return shared + (_SEATS + thread * _LINE)


def _spin(word: Pointer, goal: Value, spins: Index) -> None:
    left = Variable(i64(spins))
    with repeat_while(lambda: (word.atomic_load() < goal) & (left.value > 0)):
        target().relax()
        left.value -= 1


def _wait(shared: Pointer, me: Value, word: Pointer, goal: Value) -> None:
    """Until `word` reaches `goal`: spin briefly, then sleep on a lock that `_wake` releases."""
    seat = _seat(shared, me)
    with repeat_while(lambda: word.atomic_load() < goal):
        _spin(word, goal, shared[_SPINS])
        with when(word.atomic_load() < goal):
            (shared + _SLEEPERS).atomic_add(1)
            (seat + _ASLEEP).exchange(1)
            must_sleep = Variable(i64(1))
            with when(word.atomic_load() >= goal):
                # If the flag is gone, a waker has taken it, and its release has to be used up.
                must_sleep.value = 1 - (seat + _ASLEEP).exchange(0)
            with when(must_sleep.value > 0):
                call(shared[_ACQUIRE], seat[_LOCK], i32(1))
            (shared + _SLEEPERS).atomic_add(-1)


def _wake(shared: Pointer) -> None:
    with when((shared + _SLEEPERS).atomic_load() > 0), loop(shared[_THREADS]) as thread:
        seat = _seat(shared, thread)
        with when((seat + _ASLEEP).atomic_load() > 0), when((seat + _ASLEEP).exchange(0) > 0):
            call(shared[_RELEASE], seat[_LOCK])


def _claim(counter: Pointer, low: Value, high: Value) -> Value:
    """The next number from `low` up that nobody else has had, or one from `high` on if all are gone."""
    number, trying = Variable(high), Variable(low < high)
    with repeat_while(lambda: trying.value):
        seen = counter.atomic_load()
        number.value = maximum(seen, low)
        trying.value = number.value < high
        with when(trying.value):
            trying.value = ~counter.replace(seen, number.value + 1)
    return number.value


def _walk(shared: Pointer, me: Value, end: Value) -> None:
    first, threads, done = shared[_FIRST], shared[_THREADS], shared + _DONE
    launches = Pointer.at(shared[_LAUNCH_TABLE], i64)
    with loop(shared[_STAGES]) as index:
        stage = Pointer.at(shared[_STAGE_TABLE], i64) + 2 * index
        # The tables may be those of a later run by now. Nothing past `end` is claimed or waited for.
        start, stop = first + stage[0], minimum(first + stage[2], end)
        count, turn = maximum(stop - start, 0), Variable(i64(0))
        with repeat_while(lambda: (turn.value < threads) & (done.atomic_load() < stop)):
            owner, finished = (me + turn.value) % threads, Variable(i64(0))
            seat = _seat(shared, owner)
            low, high = (start + (count * share + threads - 1) // threads for share in (owner, owner + 1))
            with repeat_while(lambda: _claim(seat + _CLAIMED, low, high) < high):
                item = Variable(low + finished.value - first)
                with when(turn.value > 0):
                    item.value = high - 1 - (_claim(seat + _TAKEN, low, high) - low) - first
                row = Variable(3 * stage[1])
                with repeat_while(lambda: launches[row.value + 3] <= item.value):
                    row.value += 3
                launch = launches + row.value
                call(launch[1], launch[2], item.value - launch[0], _seat(shared, me)[_SCRATCH])
                finished.value += 1
            with when(finished.value > 0), when(done.atomic_add(finished.value) + finished.value >= stop):
                _wake(shared)
            with when(turn.value.equals(0)):
                _spin(done, stop, _SPINS_BEFORE_TAKING)
            turn.value += 1
        _wait(shared, me, done, stop)


@kernel
def _lead(end: Value, shared: Longs) -> None:
    (shared + _END).exchange(end)
    _wake(shared)
    _walk(shared, i64(0), end)
    with loop(shared[_THREADS]) as thread:
        (_seat(shared, thread) + _CLAIMED).exchange(end)


@kernel
def _follow(me: Value, shared: Longs) -> None:
    end = Variable(i64(0))
    with repeat_while(lambda: end.value >= 0):
        _wait(shared, me, shared + _END, end.value + 1)
        end.value = (shared + _END).atomic_load()
        _walk(shared, me, end.value)


_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)  # calls release the GIL


class Pool:
    """The caller and `threads` - 1 others, which sleep when there is no work."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._turn = threading.Lock()
        self._shared = shared = allocate(8 * (_SEATS + threads * _LINE)).view(np.int64)
        self._stages = allocate(16 * MOST_LAUNCHES).view(np.int64)
        self._launches = allocate(24 * MOST_LAUNCHES).view(np.int64)
        self._scratch = allocate(threads * SCRATCH_BYTES)
        self._arguments = (ctypes.c_int64 * 1)(shared.ctypes.data)
        shared[[_STAGE_TABLE, _LAUNCH_TABLE]] = self._stages.ctypes.data, self._launches.ctypes.data
        shared[[_THREADS, _SPINS]] = threads, _SPINS_BEFORE_SLEEP if threads <= usable_cores() else 1
        # Python's own locks work without the GIL, and the same on every system.
        python = ctypes.pythonapi
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", python))
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", python))
        shared[_ACQUIRE] = ctypes.cast(acquire, ctypes.c_void_p).value or 0
        shared[_RELEASE] = ctypes.cast(python.PyThread_release_lock, ctypes.c_void_p).value or 0
        for thread, seat in enumerate(shared[_SEATS:].reshape(threads, _LINE)):
            seat[[_LOCK, _SCRATCH]] = new_lock(), self._scratch.ctypes.data + thread * SCRATCH_BYTES
            acquire(int(seat[_LOCK]), 1)
        self._lead, self._follow = (_ENTRY(entry.address(TARGETS["generic"])) for entry in (_lead, _follow))
        for thread in range(1, threads):
            threading.Thread(target=self._serve, args=[thread], name=f"ferrule-worker-{thread}", daemon=True).start()

    def _serve(self, thread: int) -> None:
        self._follow(self._arguments, thread, None)

    def run(self, schedule: Schedule) -> None:
        with self._turn:
            self._stages[: len(schedule.stages)] = schedule.stages
            self._launches[: len(schedule.launches)] = schedule.launches
            first = int(self._shared[_END])
            self._shared[_FIRST], self._shared[_STAGES] = first, len(schedule.stages) // 2 - 1
            self._lead(self._arguments, first + schedule.items, None)

    def launch(self, kernel: int, arguments: Sequence[int], items: int) -> None:
        self.run(Schedule([[Launch(kernel, arguments, items)]]))


@cache
def shared_pool(threads: int) -> Pool:
    """Models with the same number of threads take turns on one pool, rather than fight for the cores."""
    return Pool(threads)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shared_pool.cache_clear)
