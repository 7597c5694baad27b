"""Every op in plain NumPy: slow, and the measure of the other back ends."""

import psutil

from ferrule.backends.protocol import Backend, Device


def devices(automatic: bool) -> list[Device]:
    return (
        []
        if automatic
        else [Device("reference", "Plain NumPy, to check the others", psutil.virtual_memory().total, _open)]
    )


def _open(threads: int | None) -> Backend:
    from ferrule.backends.reference.backend import ReferenceBackend

    return ReferenceBackend()
