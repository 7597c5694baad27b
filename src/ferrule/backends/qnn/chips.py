"""Snapdragon chips, and which one this machine has."""

import contextlib
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

from ferrule.base.errors import unknown_name

_DEVICE_TREE = Path("/proc/device-tree/compatible")


class Chip(NamedTuple):
    name: str
    soc_model: int  # QNN's number for it
    architecture: int  # of its HTP
    other_names: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name} (HTP V{self.architecture})"

    @property
    def fault(self) -> str | None:
        if self.architecture < 69:
            return f"QNN cannot compile Ferrule's F16 graphs for {self}. They need V69 or later."
        return None


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("SM8350", 30, 68, ("888",)),
        Chip("SM8450", 36, 69, ("8 Gen 1",)),
        Chip("SM8475", 42, 69, ("8+ Gen 1",)),
        Chip("SM8550", 43, 73, ("8 Gen 2",)),
        Chip("SM8650", 57, 75, ("8 Gen 3",)),
        Chip("SM8750", 69, 79, ("8 Elite",)),
        Chip("SC8380XP", 60, 73, ("X Elite", "X1E80100")),
    )
}


def chip_named(name: str) -> Chip:
    def plain(text: str) -> str:
        return re.sub(r"snapdragon|[\s_-]", "", text.lower())

    for chip in CHIPS.values():
        if plain(name) in map(plain, (chip.name, *chip.other_names)):
            return chip
    raise unknown_name("chip", name, [*CHIPS, "X Elite"])


def emulated() -> bool:
    """On x86, QNN's HTP library is a compiler and an emulator."""
    return platform.machine().lower() in ("x86_64", "amd64")


def processor() -> str:
    """What the system calls it: "qcom,sm8650" among a board's names, or "Snapdragon(R) X Elite - X1E80100 - ..."."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            import winreg

            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
        return _DEVICE_TREE.read_text(errors="replace").replace("\0", " ")
    return ""


def is_snapdragon(description: str) -> bool:
    return bool(re.search(r"(?i)\bqcom,|snapdragon", description))


def chip_in(description: str) -> Chip | None:
    if re.search(r"(?i)\bx1e-?\d", description):  # each model of the X Elite has a number of its own
        return CHIPS["SC8380XP"]
    return next((chip for name, chip in CHIPS.items() if name in description.upper()), None)
