"""Activation functions, as expressions."""

import math

from ferrule.graph.expression import Expression, exp, log, maximum


def sigmoid(x: Expression) -> Expression:
    return 1.0 / (1.0 + exp(-x))


def softplus(x: Expression) -> Expression:
    return maximum(0.0, x) + log(1.0 + exp(-maximum(-x, x)))


def silu(x: Expression) -> Expression:
    return x / (1.0 + exp(-x))


def elu(x: Expression) -> Expression:
    return maximum(0.0, x) + (exp(-maximum(0.0, -x)) - 1.0)


def gelu(x: Expression) -> Expression:
    """The exact form, with Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7."""
    size = maximum(-x, x)
    t = 1.0 / (1.0 + size * (0.3275911 * 0.5**0.5))
    series = t * 1.061405429 - 1.453152027
    for coefficient in (1.421413741, -0.284496736, 0.254829592):
        series = t * series + coefficient
    return maximum(0.0, x) - size * 0.5 * (t * series) * exp(x * x * -0.5)


def tanh(x: Expression) -> Expression:
    return 2.0 / (1.0 + exp(x * -2.0)) - 1.0


def gelu_tanh(x: Expression) -> Expression:
    return x / (1.0 + exp(x * (1.0 + 0.044715 * x * x) * (-2 * (2 / math.pi) ** 0.5)))
