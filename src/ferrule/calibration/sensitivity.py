"""What the survey finds out about one matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ferrule.calibration.moments import Moment, Tokens, damped
from ferrule.calibration.pieces import Array
from ferrule.calibration.subject import Subject, weight_of
from ferrule.formats.compensation import Floats, residual_weights
from ferrule.graph import ops
from ferrule.graph.nodes import Tensor

_NOTHING = np.zeros(0, np.float32)
ACTIVATION_GROUPS = 32, 256  # on a CPU, so many inputs share a scale: 256 for types with blocks that long


class Sensitivity(NamedTuple):
    """Rounding errors e cost a KL divergence of about rows @ e² @ columns / 2."""

    rows: Floats  # these add up to 1. Experts' rows follow each other.
    columns: Floats
    stakes: Floats  # |gradient|² |input|², for each token, or each pair of a token and an expert
    activations: Floats  # the divergence that rounding its inputs to 8 bits causes, for each of ACTIVATION_GROUPS
    outputs: Floats = _NOTHING  # the second moment of the gradient, where it is worth its cost
    inputs: Floats = _NOTHING  # for a table: the matrix that weighs the error of a row

    @staticmethod
    def of_table(uses: Sequence[Sensitivity], tokens: int) -> Sensitivity:
        """A looked-up row's error meets the gradient as an output row's error meets the input, so the two add up."""
        inputs = damped(np.sum([each.inputs for each in uses], axis=0), tokens)
        return Sensitivity(uses[-1].rows, residual_weights(inputs), _NOTHING, uses[-1].activations, inputs=inputs)


def evened(stakes: Floats) -> Floats:
    """As measured, a tenth of the tokens would drown out the rest, and leave too few to learn correlations from.

    Their roots alone would neglect the few, such as the first, on which all others' attention rests.
    """
    return 0.25 * _shares(stakes) + 0.75 * _shares(np.sqrt(stakes)) if stakes.size else stakes


def gains(stakes: Floats, squares: Floats) -> Floats:
    """What makes vectors with these squared lengths count by their stakes, however huge their activations are."""
    return np.sqrt(stakes / np.maximum(squares, 1e-30))


def has_related_outputs(node: Tensor) -> bool:
    """The results of a widening product meet an activation function, which leaves their gradients unrelated."""
    return isinstance(node.op, ops.MatMul) and node.size <= 2 * node.inputs[0].size


class Tally:
    def __init__(self, node: Tensor, subject: Subject) -> None:
        self._node, self._subject, self._weight = node, subject, weight_of(node)
        *experts, rows, width = self._weight.shape
        self._stakes, self._is_table = [_NOTHING], subject.is_table(self._weight.name)
        self._rows, self._experts = np.zeros(rows, np.float32), np.zeros(experts or 1, np.float32)
        self._rounding, self._rounded_tokens = np.zeros(len(ACTIVATION_GROUPS), np.float32), 0
        self._inputs, self._outputs = (
            Moment(width),
            Moment(rows) if has_related_outputs(node) and not self._is_table else None,
        )

    def add(self, gradient: Array, x: Array, chosen: Array | None = None) -> None:
        gradient, threads = gradient.reshape(-1, gradient.shape[-1]), self._subject.threads
        squares = np.vecdot(gradient, gradient)
        self._subject.check_finite(squares, self._weight.name)
        if isinstance(self._node.op, ops.Gather):
            np.add.at(self._rows, x, squares)
            self._inputs.add(Tokens.of(gradient, np.ones_like(squares), threads))
            return
        x = x.reshape(-1, x.shape[-1])
        sizes = np.vecdot(x, x)
        stakes = squares.reshape(len(x), -1) * sizes[:, None]  # several experts may read one input
        self._subject.check_finite(stakes, self._weight.name)
        self._stakes.append(stakes.ravel())
        np.add.at(self._experts, np.zeros(stakes.size, int) if chosen is None else chosen.ravel(), stakes.ravel())
        self._inputs.add(Tokens.of(x, gains(stakes.sum(axis=1), sizes), threads))
        scales = gains(stakes.ravel(), squares)
        self._rows += np.square(scales) @ np.square(gradient)
        if self._outputs:
            self._outputs.add(Tokens.of(gradient, scales, threads))

    def add_rounding(self, x: Array, gradient_of_x: Array) -> None:
        """One large input makes the steps of its whole group coarse."""
        self._rounded_tokens += len(x)
        for index, size in enumerate(ACTIVATION_GROUPS):
            if x.shape[-1] % size == 0:
                groups = x.reshape(-1, size)
                steps = np.abs(groups).max(axis=1, keepdims=True).clip(1e-30) / 127
                effects = (groups - np.rint(groups / steps) * steps) * gradient_of_x.reshape(-1, size)
                self._rounding[index] += np.vdot(effects, effects)

    def result(self) -> Sensitivity:
        stakes, inputs, tokens = np.concatenate(self._stakes), self._inputs.total(), self._subject.windows.size
        rows = np.outer(_shares(self._experts), _shares(self._rows)).ravel()
        rounding = self._rounding / np.float32(2 * self._rounded_tokens or 1)
        if self._is_table:
            return Sensitivity(rows, _NOTHING, _NOTHING, rounding, inputs=inputs / np.float32(tokens))
        scale = stakes.sum() / tokens / (inputs.trace() or 1)
        columns = residual_weights(damped(inputs, tokens)) * scale
        if not self._outputs:
            return Sensitivity(rows, columns, stakes, rounding)
        outputs = self._outputs.total()
        steady = damped(outputs.copy(), tokens)
        return Sensitivity(rows, columns * residual_weights(steady).sum() / steady.trace(), stakes, rounding, outputs)


def _shares(values: Floats) -> Floats:
    return values / values.sum() if values.any() else np.full_like(values, 1 / len(values))
