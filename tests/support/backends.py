"""The back ends that share the op tests, and how far each may be from the reference."""

from collections.abc import Callable
from typing import NamedTuple


class Device(NamedTuple):
    open: Callable  # () -> its back end, or a skip
    tolerance: Callable  # graph -> the error that its arithmetic allows in a row, against the size of that row


# By the name of the back end, up to any colon. The CPU is not here: it is held to each test's own tolerance.
DEVICES = {}


def allowed(backend, graph, tolerance=2e-6):
    device = DEVICES.get(backend.name.partition(":")[0])
    return max(tolerance, device.tolerance(graph)) if device else tolerance
