"""Writing Triton with Python's own functions, tuples and loops.

A kernel is traced once, and leaves straight Triton source behind. As in `jit`, `with loop(n)` is a loop in the kernel
and a Python `for` unrolls. `tl` stands for `triton.language`. The same text is compiled, or interpreted.
"""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

Index: TypeAlias = "Value | int"


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._known = ChainMap[str, Value]()  # what the enclosing blocks have computed

    def write(self, line: str) -> None:
        self.lines.append("    " * len(self._known.maps) + line)

    def assign(self, expression: str, *, pure: bool = True) -> Value:
        if pure and expression in self._known:
            return self._known[expression]
        self._known[expression] = value = Value(f"v{len(self.lines)}")
        self.write(f"{value} = {expression}")
        return value

    @contextlib.contextmanager
    def block(self, heading: str) -> Iterator[None]:
        self.write(heading)
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents


source: ContextVar[Source] = ContextVar("source")


def _text(x: Any) -> str:
    if isinstance(x, list | tuple):
        return f"({''.join(f'{_text(each)}, ' for each in x)})"
    if isinstance(x, float):
        return f"({float(x)!r})" if math.isfinite(x) else f"float('{x}')"
    return ":" if isinstance(x, slice) else repr(x)


def call(function: str, *arguments: Any, pure: bool = True, **options: Any) -> Value:
    words = [*map(_text, arguments), *(f"{key}={_text(each)}" for key, each in options.items() if each is not None)]
    return source.get().assign(f"{function}({', '.join(words)})", pure=pure)


def _binary(symbol: str, neutral: int | None = None, swap: bool = False) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        if isinstance(other, int) and other == neutral:
            return self
        left, right = (other, self) if swap else (self, other)
        return source.get().assign(f"{_text(left)} {symbol} {_text(right)}")

    return apply


class Value:
    """A number, a pointer or a block of either. `//` and `%` are for what is not negative."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name

    __add__, __radd__ = _binary("+", 0), _binary("+", 0, swap=True)
    __sub__, __rsub__ = _binary("-", 0), _binary("-", swap=True)
    __mul__, __rmul__ = _binary("*", 1), _binary("*", 1, swap=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", swap=True)
    __floordiv__, __mod__ = _binary("//", 1), _binary("%")
    __lshift__, __rshift__, __rrshift__ = _binary("<<", 0), _binary(">>", 0), _binary(">>", swap=True)
    __and__, __or__, __xor__ = _binary("&"), _binary("|", 0), _binary("^", 0)
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    equals, differs = _binary("=="), _binary("!=")

    def __getitem__(self, index: Any) -> Value:
        parts = index if isinstance(index, tuple) else (index,)
        return source.get().assign(f"{self}[{', '.join(map(_text, parts))}]")

    def to(self, dtype: Value) -> Value:
        return call("tl.cast", self, dtype)

    def view(self, dtype: Value) -> Value:
        return call("tl.cast", self, dtype, bitcast=True)

    def like(self, other: Value) -> Value:
        return call("tl.broadcast_to", self, Value(f"{other}.shape"))

    def in_groups(self, size: int) -> Value:
        return call("tl.reshape", self, (Value(f"{self}.numel // {size}"), size))

    @property
    def wide(self) -> Value:
        """For an offset that may pass 2 GiB."""
        return self.to(i64)

    def pointer(self, dtype: Value) -> Value:
        return self.to(Value(f"tl.pointer_type({dtype})"))

    def load(self, mask: Value | None = None, **options: Any) -> Value:
        """Zero where the mask is false."""
        return call("tl.load", self, pure=False, mask=mask, other=None if mask is None else 0, **options)

    def store(self, value: Value | float, mask: Value | None = None) -> None:
        source.get().write(f"tl.store({self}, {_text(value)}, {mask})")

    # Not through `tl.sum` and its kin, which the interpreter can only call if it was chosen before Triton's import.

    def sum(self, axis: int = 0, *, keep: bool = False) -> Value:
        return call("tl.reduce", self, axis, Value("tl.standard._sum_combine"), keep_dims=keep)

    def max(self, axis: int = 0, *, keep: bool = False) -> Value:
        """It passes over NaN."""
        return call("tl.reduce", self, axis, Value("tl.standard._elementwise_max"), keep_dims=keep)

    def running_sum(self) -> Value:
        return call("tl.associative_scan", self, 0, Value("tl.standard._sum_combine"))


class _Language:
    def __getattr__(self, name: str) -> Callable[..., Value]:
        return lambda *arguments, **options: call(f"tl.{name}", *arguments, **options)


tl = _Language()
f16, f32, f64, bf16 = (Value(f"tl.{name}") for name in ("float16", "float32", "float64", "bfloat16"))
i8, i32, i64, u8, u16, u32 = (Value(f"tl.{kind}") for kind in ("int8", "int32", "int64", "uint8", "uint16", "uint32"))


class Variable:
    """A value that a loop or a branch changes."""

    def __init__(self, initial: Value) -> None:
        self._name = source.get().assign(repr(initial), pure=False)

    @property
    def value(self) -> Value:
        return source.get().assign(repr(self._name), pure=False)

    @value.setter
    def value(self, value: Value) -> None:
        source.get().write(f"{self._name} = {value}")


@contextlib.contextmanager
def loop(stop: Index, start: Index = 0, step: Index = 1) -> Iterator[Value]:
    name = f"i{len(source.get().lines)}"
    with source.get().block(f"for {name} in range({start}, {stop}, {step}):"):
        yield source.get().assign(name)


def when(condition: Value) -> contextlib.AbstractContextManager[None]:
    return source.get().block(f"if {condition}:")


def barrier() -> None:
    """An item's threads finish their loads and stores before any goes on."""
    source.get().write("tl.debug_barrier()")


def indices(count: int) -> Value:
    return tl.arange(0, count)


def zeros(*shape: int) -> Value:
    return tl.full(shape, 0, f32)


def below(index: Value, limit: int, size: int) -> Value | None:
    """The mask of indices that come in blocks of `size`, if they need one."""
    return index < limit if limit % size else None


def both(first: Value | None, second: Value | None) -> Value | None:
    return first & second if first and second else first or second


def nearest_whole(x: Value) -> Value:
    """Ties go to even. For less than 2^22."""
    return x + 12582912.0 - 12582912.0


def interleaved(values: list[Value]) -> Value:
    """A power of two of them side by side, in new last axes of 2. Each thread keeps its own."""
    return values[0] if len(values) == 1 else tl.join(interleaved(values[::2]), interleaved(values[1::2]))


def dot(a: Value, b: Value, total: Value | None, *, half: bool) -> Value:
    """Floats take three passes of the tensor cores, which leave about 21 bits."""
    return tl.dot(a, b, total, input_precision=None if half else "tf32x3")


def power_of_two(least: int, low: int = 1, high: int = 1 << 30) -> int:
    return min(max(1 << max(least - 1, 0).bit_length(), low), high)


def ceil_div(count: Any, size: Any) -> Any:
    return (count + (size - 1)) // size
