"""QNN's three devices on this machine."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import psutil

from ferrule.backends.protocol import Backend, Device
from ferrule.backends.qnn import chips
from ferrule.backends.qnn.target import Target
from ferrule.base.errors import Error

CHIP_VARIABLE, LIBRARY_VARIABLE = "FERRULE_QNN_SOC", "FERRULE_QNN_CPU_LIBRARY"
_EMULATED_CHIP = "SM8650"


def missing_packages() -> str | None:
    if find_spec("onnxruntime_qnn") and find_spec("onnx"):
        return None
    return 'QNN is not installed. On Linux or Windows, add it with pip install ".[qnn]" in Ferrule\'s folder.'


def own_chip() -> chips.Chip | None:
    """The one that the user names, or else the one that is detected."""
    named = os.environ.get(CHIP_VARIABLE, "").strip()
    return chips.chip_named(named) if named else chips.chip_in(chips.processor())


def listed() -> list[Device]:
    if missing := missing_packages():
        return [_device(Target("htp"), "Qualcomm's NPU", missing)._replace(name="qnn")]
    absent = None if chips.is_snapdragon(chips.processor()) else "This machine has no Snapdragon."
    library = Path(os.environ.get(LIBRARY_VARIABLE, "")).expanduser().absolute()
    lacking = f"Set {LIBRARY_VARIABLE} to the path of libQnnCpu.so or QnnCpu.dll, from Qualcomm's SDK."
    return [
        _htp(absent),
        _device(Target("gpu"), "Qualcomm's Adreno GPU", absent),
        _device(Target("cpu", library=str(library)), "QNN's CPU library", None if library.is_file() else lacking),
    ]


def _htp(absent: str | None) -> Device:
    try:
        chip = own_chip()
    except Error as error:
        return _device(Target("htp"), "Qualcomm's NPU", f"{CHIP_VARIABLE}: {error}")
    if chips.emulated():
        chip = chip or chips.CHIPS[_EMULATED_CHIP]
        return _device(Target("htp", chip), f"A slow emulator of {chip}", chip.fault)
    return _device(Target("htp", chip), f"The NPU of {chip or 'a Snapdragon'}", chip.fault if chip else absent)


def _device(target: Target, description: str, unavailable: str | None) -> Device:
    memory = psutil.virtual_memory().total
    return Device(target.name, description, memory, partial(_open, target), unavailable, usual=target.kind == "htp")


def _open(target: Target, threads: int | None) -> Backend:
    from ferrule.backends.qnn.backend import QnnBackend

    return QnnBackend(target)
