"""Progress of long jobs, on standard error. A terminal gets a bar, and a log gets a line now and then."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Literal, NamedTuple

_SECONDS_A_LINE = 30


@contextlib.contextmanager
def progress_bar(
    label: str, total: float, unit: Literal["bytes", "items", "share"] = "bytes"
) -> Iterator[Callable[[float], None]]:
    """The block gets a function that advances it."""
    from rich import progress
    from rich.console import Console

    amount = {"bytes": progress.DownloadColumn, "items": progress.MofNCompleteColumn}.get(unit)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        amount() if amount else progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    console, said = Console(stderr=True), time.monotonic()

    def advance(done: float) -> None:
        nonlocal said
        bar.advance(task, done)
        if not console.is_terminal and time.monotonic() - said > _SECONDS_A_LINE:
            said, state = time.monotonic(), bar.tasks[0]
            left = f", about {timedelta(seconds=state.time_remaining)} left" if state.time_remaining else ""
            print(f"{label}: {state.percentage:.0f}%{left}", file=sys.stderr, flush=True)

    # A single step may take minutes, so the estimate looks back over all of them.
    with progress.Progress(*columns, console=console, redirect_stdout=False, speed_estimate_period=math.inf) as bar:
        task = bar.add_task(label, total=total)
        yield advance


class Step(NamedTuple):
    cost: int  # against the other steps of its job
    run: Callable[[], None]


def run_steps(label: str, steps: Iterable[Step]) -> None:
    if steps := list(steps):
        with progress_bar(label, sum(step.cost for step in steps), "share") as advance:
            for step in steps:
                step.run()
                advance(step.cost)
