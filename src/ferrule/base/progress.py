"""Progress of long jobs, on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import NamedTuple

_SECONDS_A_LINE = 60


@contextlib.contextmanager
def progress_bar(label: str, total: int, *, in_bytes: bool = True) -> Iterator[Callable[[int], None]]:
    """Show a bar for `total` bytes, or other units. The block gets a function that advances it."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.advance(task, done)


class Step(NamedTuple):
    cost: float  # against the other steps of its job
    run: Callable[[], None]


def run_steps(label: str, steps: Iterable[Step]) -> None:
    """For jobs of minutes or hours. A terminal gets a bar, and a log gets a line a minute."""
    from rich import progress
    from rich.console import Console

    steps, console = list(steps), Console(stderr=True)
    total, done = sum(step.cost for step in steps), 0.0
    columns = (*progress.Progress.get_default_columns()[:-1], progress.TextColumn("{task.fields[time]}"))
    with progress.Progress(*columns, console=console, redirect_stdout=False, disable=not steps) as bar:
        task, start = bar.add_task(label, total=total or 1, time=""), time.monotonic()
        said = start
        for step in steps:
            step.run()
            done, now = done + step.cost, time.monotonic()
            left = f"about {timedelta(seconds=round((now - start) * (total / done - 1)))} left" if done else ""
            bar.update(task, completed=done, time=left)
            if left and not console.is_terminal and now - said > _SECONDS_A_LINE:
                said = now
                print(f"{label}: {done / total:.0%}, {left}", file=sys.stderr, flush=True)
        bar.update(task, completed=total or 1, time=f"took {timedelta(seconds=round(time.monotonic() - start))}")
