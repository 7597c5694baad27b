"""Triton's interpreter in the place of a card. It is very slow, and is there for tests."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

from ferrule.backends.cuda.compiler import Chip, function_of
from ferrule.backends.cuda.primitives import FENCE, LOAD_FOUR, LOAD_ONCE, TWINS
from ferrule.backends.cuda.steps import Kernel, Launch
from ferrule.base.machine import free_memory

_lock = threading.Lock()  # the interpreter patches `triton.language` while it runs
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)  # it reports nothing, and is slow


class Interpreter:
    name = "cuda:interpreter"
    chip = Chip(80, 4, 99 << 10)  # with few processors, work is cut into few items

    def free_memory(self) -> int:
        return free_memory()

    def allocate(self, size: int) -> torch.Tensor:
        return torch.full((size,), 255, dtype=torch.uint8)  # NaN, as any float

    staging = allocate

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        def replay() -> None:
            with _lock, np.errstate(all="ignore"):
                for kernel, items, arguments in launches:
                    _interpreted(kernel)[items,](*map(_argument, kernel.types, arguments))

        return replay

    def fetch(self, tensors: Sequence[torch.Tensor]) -> list[NDArray[Any]]:
        return [each.numpy().copy() for each in tensors]


@cache
def _interpreted(kernel: Kernel) -> Any:
    return interpreter.InterpretedFunction(function_of(kernel, _ptx))


def _tensor(values: NDArray[Any], dtype: Any, shape: Sequence[int] = ()) -> Any:
    return tl.tensor(interpreter.TensorHandle(values, dtype), tl.block_type(dtype, list(shape)) if shape else dtype)


def _argument(kind: str, value: int) -> Any:
    assert kind == "i32" or value % 16 == 0
    return _tensor(np.array([value], np.int32 if kind == "i32" else np.uint64), tl.str_to_ty(kind, None))


def _ptx(text: str, constraints: str, operands: Sequence[Any], dtype: Any, pure: bool, pack: int) -> Any:
    if text == FENCE:
        return 0
    if text in LOAD_ONCE.values():
        return tl.load(operands[0]).to(dtype)
    if text == LOAD_FOUR:
        assert not (operands[0].handle.data % 16).any()
        return tuple(tl.load(operands[0] + index) for index in range(4))
    words = (np.uint32(each) if isinstance(each, int) else each.handle.data.view(np.uint32) for each in operands)
    result = TWINS[text](*np.broadcast_arrays(*words))
    return _tensor(result, dtype, result.shape)
