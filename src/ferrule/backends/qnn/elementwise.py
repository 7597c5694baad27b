"""Expressions as ONNX nodes.

In F16, an activation's formula overflows or cancels where the function itself is harmless. So a part of an expression
that has the values of one of QNN's own functions becomes that function, however it was written.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from ferrule.backends.qnn.onnx_graph import OnnxGraph
from ferrule.backends.qnn.tensor_types import Array
from ferrule.graph.expression import Expression

COARSE = 1024.0  # from here on F16 has only whole numbers, which is too few for an angle or a score
_MOST_DIVISOR = 16384.0  # the HTP takes the inverse of a greater one to be 0
_EXPONENTS = -20.0, 12.0  # the HTP's exp is 0 and too great at these, and anything at all far outside them
_CUBIC, _LINEAR = 0.044715 * (8 / math.pi) ** 0.5, (8 / math.pi) ** 0.5
_ONNX = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "maximum": "Max", "log": "Log"}
_PROBES = np.concatenate([sign * np.geomspace(1e-3, 1e5, 200) for sign in (-1, 1)])
_ARGUMENT = Expression.input(-1)


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)


_KNOWN: dict[str, Callable[[Array], Array]] = {
    "Sigmoid": _sigmoid,
    "Tanh": np.tanh,
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "silu": lambda x: x * _sigmoid(x),
    "gelu_tanh": lambda x: x * _sigmoid(_LINEAR * x + _CUBIC * x**3),
}


def lower(graph: OnnxGraph, expression: Expression, inputs: Sequence[str]) -> str:
    @cache
    def value(part: Expression | float) -> str:
        if not isinstance(part, Expression):
            return graph.reals(part)
        if part.function == "input":
            return part.evaluate(inputs, {})
        if known := recognized(part):
            return _activation(graph, known[0], value(known[1]))
        return _primitive(graph, part.function, *map(value, part.operands))

    return value(expression)


@cache
def recognized(expression: Expression) -> tuple[str, Expression] | None:
    """The known function that it is, and of what."""
    for argument in dict.fromkeys(_parts(expression)):
        alone = _replaced(expression, argument)
        if all(part == _ARGUMENT for part in _parts(alone) if part.function == "input"):
            with np.errstate(all="ignore"):
                values = alone.evaluate([_PROBES], {f.__name__: f for f in (np.exp, np.log, np.sin, np.maximum)})
                for name, function in _KNOWN.items():
                    if np.allclose(values, function(_PROBES), rtol=1e-6, atol=1e-6):
                        return name, argument
    return None


def _parts(expression: Expression) -> Iterator[Expression]:
    for operand in expression.operands:
        if isinstance(operand, Expression):
            yield operand
            yield from _parts(operand)


def _replaced(expression: Expression, argument: Expression) -> Expression:
    if expression == argument:
        return _ARGUMENT
    operands = (_replaced(each, argument) if isinstance(each, Expression) else each for each in expression.operands)
    return Expression(expression.function, tuple(operands))


def _activation(graph: OnnxGraph, name: str, x: str) -> str:
    """None is greater than its argument, so none needs watching."""
    if name == "silu":
        return graph.add("Mul", x, graph.add("Sigmoid", x))
    if name == "gelu_tanh":
        near = _clipped(graph, x, -8, 8)
        slope = graph.add("Mul", graph.add("Mul", near, near), graph.reals(_CUBIC))
        gate = graph.add("Sigmoid", graph.add("Mul", near, graph.add("Add", slope, graph.reals(_LINEAR))))
        return graph.add("Mul", x, gate)
    return graph.add(name, x)


def _primitive(graph: OnnxGraph, function: str, x: str, *others: str) -> str:
    match function:
        case "square":
            return graph.watched(graph.add("Mul", x, x))
        case "divide":
            inverse = graph.add("Reciprocal", graph.watched(others[0], "a divisor", _MOST_DIVISOR))
            return graph.watched(graph.add("Mul", x, graph.watched(inverse, "an inverse")))
        case "exp":
            return graph.watched(graph.add("Exp", _clipped(graph, x, *_EXPONENTS) if graph.target.half else x))
        case "sin":
            return graph.add("Sin", graph.watched(x, "an angle", COARSE))
    return graph.watched(graph.add(_ONNX[function], x, *others))


def _clipped(graph: OnnxGraph, x: str, least: float, most: float) -> str:
    return graph.add("Min", graph.add("Max", x, graph.reals(least)), graph.reals(most))
