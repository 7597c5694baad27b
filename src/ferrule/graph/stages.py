"""Ordering the steps that a back end has made of a graph, by what they read and write."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar


class Work(Protocol):
    @property
    def reads(self) -> Sequence[Any]: ...

    @property
    def writes(self) -> Sequence[Any]: ...


Step = TypeVar("Step", bound=Work)


def in_stages(steps: Sequence[Step]) -> list[list[Step]]:
    """Each step as early as what it reads allows, so that independent ones run with no wait between them."""
    stages: list[list[Step]] = []
    ready: dict[Any, int] = {}
    for step in steps:
        level = max((ready.get(place, 0) for place in step.reads), default=0)
        if level == len(stages):
            stages.append([])
        stages[level].append(step)
        ready |= dict.fromkeys(step.writes, level + 1)
    return stages


def stages_in_use(
    stages: Sequence[Sequence[Work]], given: Iterable[Any], results: Iterable[Any]
) -> dict[Any, tuple[int, int]]:
    """The first and the last stage of all that is read or written. `given` is there before, and `results` stay."""
    uses = dict.fromkeys(given, (-1, -1))
    for index, stage in enumerate(stages):
        for place in (each for step in stage for each in (*step.reads, *step.writes)):
            uses[place] = uses.get(place, (index,))[0], index
    return uses | {place: (uses.get(place, (len(stages),))[0], len(stages)) for place in results}
