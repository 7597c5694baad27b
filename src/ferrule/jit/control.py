"""Variables, loops and branches. A Python `for` unrolls; a `with loop(...)` runs in the kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from llvmlite import ir

from ferrule.jit.memory import Pointer
from ferrule.jit.tracing import builder, target, trace
from ferrule.jit.values import Index, Operand, Value, i64


class Variable:
    """A value that changes from one pass of a loop to the next, or in a branch."""

    def __init__(self, initial: Value) -> None:
        self._dtype, self._lanes = initial.dtype, initial.lanes
        self._slot = trace().entry.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot), self._dtype)

    @value.setter
    def value(self, value: Operand) -> None:
        builder().store(self._dtype(value, self._lanes).ir, self._slot)


@contextlib.contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    emit = builder()
    test, body, after = (emit.append_basic_block() for _ in range(3))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch(condition().ir, body, after)
    emit.position_at_end(body)
    yield
    emit.branch(test)
    emit.position_at_end(after)


@contextlib.contextmanager
def loop(stop: Index, *, start: Index = 0, step: Index = 1) -> Iterator[Value]:
    counter = Variable(i64(start))
    with repeat_while(lambda: counter.value < stop):
        yield (index := counter.value)
        counter.value = index + step


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.ir):
        yield


def vectors(width: int, lanes: int) -> Iterator[tuple[Index, int]]:
    """Cover `width` elements: yields (start, lanes in use) once inside a loop, and once more for any remainder."""
    whole = width // lanes * lanes
    if whole:
        with loop(whole, step=lanes) as start:
            yield start, lanes
    if whole < width:
        yield whole, width - whole


def keep_order() -> None:
    """The compiler moves no access to memory across this point. It costs no instruction."""
    builder().fence("seq_cst", "singlethread")


def copy(destination: Pointer, source: Pointer, count: int) -> None:
    lanes = target().lanes
    for start, used in vectors(count, lanes):
        (destination + start).store((source + start).load(lanes, used), used)


def call(address: Value, *arguments: Value) -> None:
    """Call native code that takes integers and pointers, and ignore its result."""
    signature = ir.FunctionType(ir.VoidType(), [argument.ir.type for argument in arguments])
    function = builder().inttoptr(address.ir, signature.as_pointer())
    builder().call(function, [argument.ir for argument in arguments])
