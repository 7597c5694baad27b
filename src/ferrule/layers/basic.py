"""Projections and norms."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ferrule.graph import build
from ferrule.graph.expression import Expression
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Weight
from ferrule.layers.derived import constant, row_range
from ferrule.layers.kernels import kernel_matrix
from ferrule.layers.weights import Weights


def linear(
    weights: Weights, name: str, x: Tensor, width: int, chosen: Tensor | None = None, rows: slice | None = None
) -> Tensor:
    """With any bias and adapters, and the scale that NVFP4 and F8 weights come with.

    With `chosen`, the file has a matrix for each expert. With `rows`, only those of the `width` results are made.
    """
    return adapted(weights, name, x, unadapted(weights, name, x, width, chosen, rows), width, chosen, rows)


def unadapted(
    weights: Weights, name: str, x: Tensor, width: int, chosen: Tensor | None = None, rows: slice | None = None
) -> Tensor:
    experts, given = _experts(chosen), x.shape[-1]
    matrix = (
        weights.tensor(f"{name}.weight", *experts, width, given)
        if chosen
        else kernel_matrix(weights, name, width, given)
    )
    y = _multiply(x, row_range(matrix, rows), chosen, weights.round_activations)
    if f"{name}.scale" in weights:
        scale = weights.values(f"{name}.scale", *(experts or (1,)))
        y = build.elementwise(Expression.__mul__, y, _looked_up(scale.reshape(*experts, 1), y, chosen))
    if f"{name}.input_scale" in weights:
        weights.find(f"{name}.input_scale")  # for hardware that rounds activations to FP4 or FP8
    if f"{name}.bias" not in weights:
        return y
    return build.add(
        y, _looked_up(weights.values(f"{name}.bias", *experts, width)[..., rows or slice(None)], y, chosen)
    )


def adapted(
    weights: Weights,
    name: str,
    x: Tensor,
    y: Tensor,
    width: int,
    chosen: Tensor | None = None,
    rows: slice | None = None,
) -> Tensor:
    """Add to `y` what adapters make of `x`. Their products are small, so nothing is rounded."""
    for change in weights.adapters.changes_to(weights.prefix + name, (*_experts(chosen), width, x.shape[-1])):
        narrow = _multiply(x, change.down, chosen, False)
        y = build.add(y, times(_multiply(narrow, row_range(change.up, rows), chosen, False), change.scale))
    return y


def linear_parts(
    weights: Weights, name: str, x: Tensor, widths: Sequence[int], chosen: Tensor | None = None
) -> list[Tensor]:
    """The results of one matrix, cut into parts of these widths."""
    edges = [0, *itertools.accumulate(widths)]
    return [linear(weights, name, x, edges[-1], chosen, slice(*part)) for part in itertools.pairwise(edges)]


def projections(
    weights: Weights, x: Tensor, fused: str, widths: Mapping[str, int], chosen: Tensor | None = None
) -> list[Tensor]:
    """Several of the same input, whose matrices a file holds apart or joined under the name `fused`."""
    if f"{fused}.weight" not in weights:
        return [linear(weights, name, x, width, chosen) for name, width in widths.items()]
    parts = zip(widths, linear_parts(weights, fused, x, list(widths.values()), chosen), strict=True)
    return [adapted(weights, name, x, y, widths[name], chosen) for name, y in parts]


def _experts(chosen: Tensor | None) -> tuple[int, ...]:
    """The leading part of a weight's shape."""
    return chosen.inputs[0].shape if chosen else ()


def _multiply(x: Tensor, matrix: Weight, chosen: Tensor | None, rounds: bool) -> Tensor:
    if chosen:
        return build.expert_matmul(x, matrix, chosen, round_activations=rounds)
    return build.matmul(x, matrix, round_activations=rounds)


def _looked_up(values: NDArray[np.float32], y: Tensor, chosen: Tensor | None) -> Tensor:
    return build.gather(constant(values), chosen) if chosen else build.parameter(constant(values), y.shape[-1])


def times(x: Tensor, factor: float) -> Tensor:
    return build.elementwise(lambda value: value * factor, x)


def biased(weights: Weights, name: str, y: Tensor, width: int) -> Tensor:
    """With the bias, if the file has one, repeated to fill the last axis."""
    if f"{name}.bias" not in weights:
        return y
    return build.add(y, build.parameter(weights.tensor(f"{name}.bias", width), y.shape[-1]))


def scaled(weights: Weights, name: str, x: Tensor) -> Tensor:
    """With a gain for each channel, and any bias."""
    gain = weights.vector(f"{name}.weight", x.shape[-1])
    return biased(weights, name, build.elementwise(Expression.__mul__, x, gain), x.shape[-1])


def layer_norm(weights: Weights, name: str, x: Tensor, epsilon: float) -> Tensor:
    y = build.norm(x, weights.vector(f"{name}.weight", x.shape[-1]), epsilon, centred=True)
    return biased(weights, name, y, x.shape[-1])


def rms_norm(weights: Weights, name: str, x: Tensor, epsilon: float) -> Tensor:
    return build.norm(x, weights.vector(f"{name}.weight", x.shape[-1]), epsilon)


def plain_rms_norm(x: Tensor, epsilon: float, gain: float = 1.0) -> Tensor:
    return build.norm(x, build.parameter(constant(np.array([gain])), x.shape[-1]), epsilon)
