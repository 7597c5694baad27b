"""Single PTX instructions that Triton has no word for. Each has a twin in NumPy, for the interpreter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.backends.cuda.language import Index, Value, call, i32, u32

Words = NDArray[np.uint32]
TWINS: dict[str, Callable[..., NDArray[Any]]] = {}
LOAD_FOUR = "ld.global.v4.b32 {$0, $1, $2, $3}, [$4];"
LOAD_ONCE = {bits: f"ld.global.L1::no_allocate.u{bits} $0, [$1];" for bits in (8, 16, 32)}
FENCE = "bar.warp.sync -1; mov.b32 $0, 0;"


def _instruction(name: str, operands: int, result: Value = u32) -> Callable[[Any], Callable[..., Value]]:
    text = f"{name} {', '.join(f'${index}' for index in range(operands + 1))};"

    def define(twin: Callable[..., NDArray[Any]]) -> Callable[..., Value]:
        def emit(*words: Index) -> Value:
            return call("ptx", text, "=r" + ",r" * operands, words, result, True, 1)

        TWINS[text] = twin
        return emit

    return define


def _parts(words: Words, dtype: type[np.generic]) -> NDArray[Any]:
    return words[..., None].view(dtype)


@_instruction("dp4a.u32.s32", 3, i32)
def dot_bytes(unsigned: Words, signed: Words, total: Words) -> NDArray[np.int32]:
    products = _parts(unsigned, np.uint8).astype(np.int32) * _parts(signed, np.int8)
    return products.sum(axis=-1, dtype=np.int32) + total.view(np.int32)


@_instruction("prmt.b32", 3)
def pick_bytes(low: Words, high: Words, nibbles: Words) -> Words:
    """Each of the four lowest nibbles names one of the eight bytes."""
    picks = nibbles[..., None] >> np.arange(0, 16, 4) & 15
    assert picks.max() < 8, "the instruction would spread a sign"
    given = np.concatenate([_parts(low, np.uint8), _parts(high, np.uint8)], axis=-1)
    return np.ascontiguousarray(np.take_along_axis(given, picks, axis=-1)).view(np.uint32)[..., 0]


@_instruction("sub.rn.f16x2", 2)
def subtract_halves(a: Words, b: Words) -> Words:
    return (_parts(a, np.float16) - _parts(b, np.float16)).view(np.uint32)[..., 0]


@_instruction("fma.rn.f16x2", 3)
def multiply_add_halves(a: Words, b: Words, c: Words) -> Words:
    exact = _parts(a, np.float16).astype(np.float64) * _parts(b, np.float16) + _parts(c, np.float16)
    return exact.astype(np.float16).view(np.uint32)[..., 0]


def load_four(words: Value) -> list[Value]:
    """For each thread, from a pointer to u32 that divides by 16."""
    loaded = call("ptx", LOAD_FOUR, "=r,=r,=r,=r,l", [words], [u32] * 4, False, 1, pure=False)
    return [loaded[index] for index in range(4)]


def load_once(pointer: Value, bits: int) -> Value:
    """As u32, and leaving the nearest cache to the activations."""
    return call("ptx", LOAD_ONCE[bits], "=r,l", [pointer], u32, False, 1, pure=False)


def fence() -> None:
    """No load moves past it. Left alone, ptxas saves registers by putting each load off until its first use."""
    call("ptx", FENCE, "=r", [], u32, False, 1, pure=False)
