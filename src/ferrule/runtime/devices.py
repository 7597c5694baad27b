"""From a device's name to a back end."""

from collections.abc import Callable, Sequence

from ferrule.backends.protocol import Backend
from ferrule.base.errors import Error, unknown_name
from ferrule.graph.nodes import Graph


def _cpu(threads: int | None) -> Backend:
    from ferrule.backends.cpu.backend import CpuBackend

    return CpuBackend(threads)


def _reference(threads: int | None) -> Backend:
    from ferrule.backends.reference.backend import ReferenceBackend

    return ReferenceBackend()


_DEVICES: dict[str, Callable[[int | None], Backend]] = {"auto": _cpu, "cpu": _cpu, "reference": _reference}


def open_devices(device: str, threads: int | None) -> list[Backend]:
    """`device` is a name, or several with commas between them, in order of preference."""
    names = [name.strip().lower() for name in str(device).split(",")]
    for name in names:
        if name not in _DEVICES:
            raise unknown_name("device", name, _DEVICES)
    return [_DEVICES[name](threads) for name in names]


def place(graph: Graph, backends: Sequence[Backend]) -> Backend:
    """The first that runs every node."""
    reasons = []
    for backend in backends:
        if not (reason := next(filter(None, map(backend.refusal, graph.nodes)), None)):
            return backend
        reasons.append(f"On {backend.name}: {reason}.")
    raise Error(f"No chosen device can run this model. {' '.join(reasons)}")
