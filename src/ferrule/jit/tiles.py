"""Intel's AMX: eight tile registers, named by number, that multiply small matrices of bytes."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from ferrule.jit.memory import Pointer, table
from ferrule.jit.tracing import trace
from ferrule.jit.values import i8, i64


def permitted() -> bool:
    """Linux lets a process use the tiles only once it has asked."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    arch_prctl, request_permission, tile_data = (ctypes.c_long(number) for number in (158, 0x1023, 18))
    return ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def _emit(name: str, *arguments: object) -> None:
    trace().call(f"llvm.x86.{name}", ir.VoidType(), *arguments)


@contextmanager
def configured(shapes: Sequence[tuple[int, int]]) -> Iterator[None]:
    """Give the tiles these shapes: (rows, bytes a row), at most (16, 64)."""
    config = np.zeros(64, np.uint8)
    config[0] = 1
    config[48 : 48 + len(shapes)], config[16 : 16 + 2 * len(shapes) : 2] = zip(*shapes, strict=True)
    _emit("ldtilecfg", table(config).ir)
    yield
    _emit("tilerelease")


def clear(tile: int) -> None:
    _emit("tilezero", i8(tile).ir)


def load(tile: int, source: Pointer, stride: int) -> None:
    _emit("tileloadd64", i8(tile).ir, source.ir, i64(stride).ir)


def store(tile: int, destination: Pointer, stride: int) -> None:
    _emit("tilestored64", i8(tile).ir, destination.ir, i64(stride).ir)


def multiply(sums: int, rows: int, quads: int, *, unsigned_quads: bool = False) -> None:
    """sums [m, n] of i32 += rows [m, k] of i8, times quads [k / 4, n, 4]."""
    _emit("tdpbsud" if unsigned_quads else "tdpbssd", *(i8(tile).ir for tile in (sums, rows, quads)))
