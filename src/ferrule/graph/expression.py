"""Elementwise arithmetic as data, which each back end evaluates with its own functions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "square": lambda x: x * x,
}


def _binary(function: str, swap: bool = False) -> Callable[[Expression, Expression | float], Expression]:
    return lambda self, other: Expression(function, (other, self) if swap else (self, other))


@dataclass(frozen=True)
class Expression:
    """`function` of the operands. The function "input" takes the number of one of the map's inputs."""

    function: str
    operands: tuple[Expression | float, ...]

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swap=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swap=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swap=True)

    def __neg__(self) -> Expression:
        return self * -1.0

    @staticmethod
    def input(number: int) -> Expression:
        return Expression("input", (number,))

    def substitute(self, inputs: Sequence[Expression]) -> Expression:
        if self.function == "input":
            return self.evaluate(inputs, {})
        operands = (each.substitute(inputs) if isinstance(each, Expression) else each for each in self.operands)
        return Expression(self.function, tuple(operands))

    def evaluate(self, inputs: Sequence[Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
        """`inputs` bring their own operators; `functions` supplies the rest, such as "exp"."""
        values = [each.evaluate(inputs, functions) if isinstance(each, Expression) else each for each in self.operands]
        if self.function == "input":
            return inputs[int(values[0])]
        return (_OPERATORS.get(self.function) or functions[self.function])(*values)


def exp(x: Expression) -> Expression:
    return Expression("exp", (x,))


def log(x: Expression) -> Expression:
    """For finite values that are not tiny."""
    return Expression("log", (x,))


def square(x: Expression) -> Expression:
    return Expression("square", (x,))


def sin(x: Expression) -> Expression:
    return Expression("sin", (x,))


def maximum(least: Expression | float, x: Expression) -> Expression:
    """NaN where `x` is."""
    return Expression("maximum", (least, x))
