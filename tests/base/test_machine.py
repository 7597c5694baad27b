import os

import psutil
import pytest

from ferrule.backends.cpu.backend import CpuBackend
from ferrule.base.machine import free_memory, usable_cores


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A root folder that describes control groups, on a machine of 64 cores."""
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(48), raising=False)

    def describe(membership, files):
        for name, text in {
            "proc/self/cgroup": membership,
            **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return describe


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 48),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/pods/one", {"pods/cpu.max": "200000 100000", "pods/one/cpu.max": "max 100000"}, 2),
        (
            "4:cpu,cpuacct:/docker/abc",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 48),
    ],
)
def test_threads_follow_the_quota(container, membership, files, cores, monkeypatch):
    monkeypatch.setattr(usable_cores, "__defaults__", (container(membership, files),))
    assert CpuBackend().threads == cores


def test_free_memory_follows_the_limit(container):
    assert free_memory(container("0::/", {"memory.max": "1000", "memory.stat": "anon 300\nfile 500"})) == 700
    assert free_memory(container("0::/", {"memory.max": "max"})) > 0
    only_totals = {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "400"}
    assert free_memory(container("3:memory:/", only_totals)) == 600
