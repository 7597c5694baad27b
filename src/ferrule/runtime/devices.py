"""From a device's name to a back end."""

import importlib
import pkgutil
from collections.abc import Sequence

import ferrule.backends
from ferrule.backends.protocol import Backend, Device
from ferrule.base.errors import Error, unknown_name
from ferrule.runtime.placement.parts import Placement

_PACKAGES = [each.name for each in pkgutil.iter_modules(ferrule.backends.__path__) if each.ispkg]
KINDS = sorted(_PACKAGES, key=lambda kind: kind in ("cpu", "reference"))  # in the order that `auto` prefers


def devices_of(kind: str, *, automatic: bool = False) -> list[Device]:
    found: list[Device] = importlib.import_module(f"ferrule.backends.{kind}").devices(automatic)
    return found


def open_devices(device: str, threads: int | None) -> list[Backend]:
    """`device` is a name, or several with commas between them, in order of preference. The CPU takes what is left."""
    named = {each.name: each for name in (*_names(device), "cpu") for each in _named(name)}
    return [each.open(threads) for each in named.values()]


def _named(name: str) -> list[Device]:
    if name == "auto":
        return [each for kind in KINDS for each in devices_of(kind, automatic=True) if not each.unavailable]
    if (kind := _kind(name)) not in KINDS:
        raise unknown_name("device", name, ("auto", *KINDS))
    listed = devices_of(kind)
    meant = [each for each in listed if each.name == name or (each.usual and name == kind)]
    if not (meant := meant or [each for each in listed if each.name == kind and each.unavailable]):
        raise unknown_name("device", name, (each.name for each in listed))
    if not (usable := [each for each in meant if not each.unavailable]):
        raise Error(f"The device {name} cannot be used. {meant[0].unavailable}")
    return usable


def require_use(device: str, placements: Sequence[Placement]) -> None:
    """A device that was named has to get something, unless those before it took everything."""
    used = {part.backend.name for placement in placements for part in placement.parts}
    passed_by = {name: why for placement in reversed(placements) for name, why in placement.passed_by.items()}
    for name in _names(device):
        whys = [why for each, why in passed_by.items() if name in (each, _kind(each))]
        if whys and not any(name in (each, _kind(each)) for each in used):
            raise Error(f"Nothing of this model can go to {name}. {whys[0]} Choose another device, or auto.")


def _names(device: str) -> list[str]:
    return [name.strip().lower() for name in str(device).split(",")]


def _kind(name: str) -> str:
    return name.partition(":")[0]
