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

    def slope(self, number: int) -> Expression:
        """The derivative by that input."""
        found = _slope(self, number)
        return found if isinstance(found, Expression) else Expression.input(number) * 0.0 + found

    def evaluate(self, inputs: Sequence[Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
        """`inputs` bring their own operators; `functions` supplies the rest, such as "exp"."""
        values = [each.evaluate(inputs, functions) if isinstance(each, Expression) else each for each in self.operands]
        if self.function == "input":
            return inputs[int(values[0])]
        return (_OPERATORS.get(self.function) or functions[self.function])(*values)


def _slope(x: Expression | float, number: int) -> Expression | float:
    if not isinstance(x, Expression) or x.function == "input":
        return float(x == Expression.input(number))
    a, b = x.operands[0], x.operands[-1]
    da, db = _slope(a, number), _slope(b, number)
    if da == db == 0:
        return 0.0
    match x.function:
        case "add" | "subtract":
            return _OPERATORS[x.function](da, db)
        case "multiply" | "square":
            return da * b + a * db
        case "divide":
            return (da - x * db) / b
        case "exp":  # bounded, or the flat end of a sigmoid would be infinity over infinity
            return exp(-maximum(-50.0, a * -1.0)) * da
        case "log":
            return da / a
        case "maximum":
            # Which is greater, as 0 or 1.
            return da + (db - da) * ((x - a) / (x - a + 1e-30))
    raise AssertionError(f"{x.function} has no derivative")


def exp(x: Expression) -> Expression:
    return Expression("exp", (x,))


def log(x: Expression) -> Expression:
    """For finite values that are not tiny."""
    return Expression("log", (x,))


def square(x: Expression) -> Expression:
    return Expression("square", (x,))


def sin(x: Expression) -> Expression:
    return Expression("sin", (x,))


def maximum(least: Expression | float, x: Expression | float) -> Expression:
    """NaN where `x` is."""
    return Expression("maximum", (least, x))
