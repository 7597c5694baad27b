"""Kernels for the processor at hand, written in the `jit` language."""

import psutil

from ferrule.backends.protocol import Backend, Device


def devices(automatic: bool) -> list[Device]:
    return [Device("cpu", "The processor", psutil.virtual_memory().total, _open)]


def _open(threads: int | None) -> Backend:
    from ferrule.backends.cpu.backend import CpuBackend

    return CpuBackend(threads)
