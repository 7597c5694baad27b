"""The function being written. Calling a kernel's Python body appends LLVM instructions to it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from llvmlite import ir

if TYPE_CHECKING:
    from ferrule.jit.targets import Target

POINTER = ir.PointerType()
# Every kernel is `void kernel(arguments, item, scratch)`, so that one native loop can call them all.
SIGNATURE = ir.FunctionType(ir.VoidType(), [POINTER, ir.IntType(64), POINTER])


class Trace:
    def __init__(self, name: str, target: Target) -> None:
        self.target = target
        self.module = ir.Module()
        self.function = ir.Function(self.module, SIGNATURE, name)
        self.function.attributes.add("nounwind")
        self.function.attributes.alignstack = 64  # or spilled vectors straddle cache lines
        self.entry = ir.IRBuilder(self.function.append_basic_block())  # holds the variables
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.tables: dict[bytes, Any] = {}
        self.scratch_used = 0

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call an LLVM intrinsic."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments)


_current: ContextVar[Trace] = ContextVar("trace")


@contextlib.contextmanager
def tracing(name: str, target: Target) -> Iterator[Trace]:
    started = Trace(name, target)
    token = _current.set(started)
    try:
        yield started
    finally:
        _current.reset(token)
    started.entry.branch(started.function.blocks[1])
    started.builder.ret_void()


def trace() -> Trace:
    return _current.get()


def builder() -> Any:
    return trace().builder


def target() -> Target:
    """The instruction set that the current kernel is compiled for."""
    return trace().target
