"""How much of the machine this process may use. In a container that is less than it can see."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from ferrule.base.errors import whole_number

MOST_THREADS = 512


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, less those that the affinity mask or a CPU quota rule out."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if len(quota := _numbers(group, names)) == 2:
                limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def thread_count(requested: int | None) -> int:
    if requested is None:
        return usable_cores()
    return whole_number("The number of threads", requested, 1, MOST_THREADS)


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that this process can still take."""
    limits = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [limit - _held(group) for limit in _numbers(group, [name])]
    return max(min(limits), 0)


def _held(group: Path) -> int:
    """What all the processes of a control group hold, less the cached files that the system can drop."""
    if not (group / "memory.stat").exists():  # in a sandbox that only imitates the kernel
        return sum(_numbers(group, ["memory.usage_in_bytes"]))
    usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return sum(int(usage.get(name, 0)) for name in ("anon", "shmem", "total_rss"))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's Linux control group and of those above it, in both versions of the layout."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _numbers(folder: Path, names: list[str]) -> list[int]:
    """The numbers in these files. "No limit" is written as `max` or -1, which do not count."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split() if word.isdigit()]
    except OSError:
        return []
