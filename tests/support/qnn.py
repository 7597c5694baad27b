"""Qualcomm's HTP emulator, where its wheel is installed."""

import pytest

from ferrule.backends.qnn.chips import emulated
from ferrule.backends.qnn.listing import missing_packages
from ferrule.runtime.devices import open_devices

ABSENT = missing_packages() or (None if emulated() else "QNN's emulator needs an x86 processor")
needs_emulator = pytest.mark.skipif(bool(ABSENT), reason=ABSENT or "")


def emulator():
    if ABSENT:
        pytest.skip(ABSENT)
    return open_devices("qnn:htp", 1)[0]
