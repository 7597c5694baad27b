"""Instruction sets: each is a vector width and a few primitives."""

import os
from functools import cache

from ferrule.base.errors import Error, unknown_name
from ferrule.jit.targets.arm import Neon
from ferrule.jit.targets.portable import LARGEST_BYTE, WIDEST_VECTOR, Target
from ferrule.jit.targets.x86 import Amx, Avx2, Avx2Vnni, Avx512, Avx512Bf16

__all__ = ["LARGEST_BYTE", "TARGETS", "WIDEST_VECTOR", "Target", "available_targets", "default_target"]

_BEST_FIRST = Amx(), Avx512Bf16(), Avx512(), Avx2Vnni(), Avx2(), Neon(), Target()
TARGETS = {target.name: target for target in _BEST_FIRST}


@cache
def available_targets() -> tuple[Target, ...]:
    """Those that this processor runs, best first."""
    return tuple(target for target in _BEST_FIRST if target.runs_here())


def default_target() -> Target:
    """The best for this processor, or the one that FERRULE_CPU_TARGET names."""
    name = os.environ.get("FERRULE_CPU_TARGET", "").strip().lower()
    if not name:
        return available_targets()[0]
    if name not in TARGETS:
        raise unknown_name("FERRULE_CPU_TARGET", name, TARGETS)
    if TARGETS[name] not in available_targets():
        usable = ", ".join(target.name for target in available_targets())
        raise Error(f"FERRULE_CPU_TARGET asks for {name}, which this processor lacks. It runs: {usable}.")
    return TARGETS[name]
