"""The back ends that share the op tests, and how far each may be from the reference."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import pytest
from support import cuda
from support.qnn import emulator

import ferrule


class Device(NamedTuple):
    open: Callable  # () -> its back end, or a skip
    tolerance: Callable  # graph -> the error that its arithmetic allows in a row, against the size of that row


# By the name of the back end, up to any colon. The CPU is not here: it is held to each test's own tolerance.
DEVICES = {"cuda": Device(cuda.open_cuda, cuda.tolerance)}
# F16 rounds by up to 5e-4, and a row passes through a few ops. Attention's exponent magnifies its scores' rounding.
DEVICES["qnn"] = Device(emulator, lambda graph: 1e-2 if graph.caches else 3e-3)


def allowed(backend, graph, tolerance=2e-6):
    device = DEVICES.get(backend.name.partition(":")[0])
    return max(tolerance, device.tolerance(graph)) if device else tolerance


def beyond_half(backend):
    """Around work on values that F16 cannot hold. A device that computes in F16 has to say so, and give no result."""
    return pytest.raises(ferrule.Error, match="in F16") if backend.name == "qnn:htp" else contextlib.nullcontext()
