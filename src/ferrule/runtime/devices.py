"""From a device's name to a back end."""

import importlib
import pkgutil
from collections.abc import Sequence

import ferrule.backends
from ferrule.backends.protocol import Backend, Device
from ferrule.base.errors import Error, unknown_name
from ferrule.graph.nodes import Graph

_PACKAGES = [each.name for each in pkgutil.iter_modules(ferrule.backends.__path__) if each.ispkg]
KINDS = sorted(_PACKAGES, key=lambda kind: kind in ("cpu", "reference"))  # in the order that `auto` prefers


def devices_of(kind: str, *, automatic: bool = False) -> list[Device]:
    found: list[Device] = importlib.import_module(f"ferrule.backends.{kind}").devices(automatic)
    return found


def open_devices(device: str, threads: int | None) -> list[Backend]:
    """`device` is a name, or several with commas between them, in order of preference."""
    named = {each.name: each for name in str(device).split(",") for each in _named(name.strip().lower())}
    return [each.open(threads) for each in named.values()]


def _named(name: str) -> list[Device]:
    if name == "auto":
        return [each for kind in KINDS for each in devices_of(kind, automatic=True) if not each.unavailable]
    if (kind := name.partition(":")[0]) not in KINDS:
        raise unknown_name("device", name, ("auto", *KINDS))
    listed = devices_of(kind)
    meant = [each for each in listed if each.name == name or (each.usual and name == kind)]
    if not (meant := meant or [each for each in listed if each.name == kind and each.unavailable]):
        raise unknown_name("device", name, (each.name for each in listed))
    if not (usable := [each for each in meant if not each.unavailable]):
        raise Error(f"The device {name} cannot be used. {meant[0].unavailable}")
    return usable


def place(graph: Graph, backends: Sequence[Backend]) -> Backend:
    """The first that runs every node."""
    reasons = []
    for backend in backends:
        if not (reason := next(filter(None, map(backend.refusal, graph.nodes)), None)):
            return backend
        reasons.append(f"On {backend.name}: {reason}.")
    raise Error(f"No chosen device can run this model. {' '.join(reasons)}")
