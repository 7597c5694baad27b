"""Quantizing a matrix for the least error in its *products*, where `encode` looks at each block alone.

The loss of an error E is trace(G E H E'). H is the second moment of the matrix's inputs, and G says how much each
direction of its outputs matters. Factoring H turns the loss into a sum over columns, if each column is rounded after
taking on the residuals of those before it (as in GPTQ). Factoring G does the same for strips of rows.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, lapack

from ferrule import jit
from ferrule.formats.decode import dequantize
from ferrule.formats.description import BlockFormat
from ferrule.formats.encode import check_faults
from ferrule.formats.encoders import kernels
from ferrule.formats.encoders.feedback import PANEL
from ferrule.formats.encoders.grids import rounded_together
from ferrule.formats.tensor_types import TensorType

Floats = NDArray[np.float32]
BYTES_A_PAIR_OF_COLUMNS = 12  # H, its inverse root and the kernel's table are held at once
_STRIPS = 32  # of rows. More would pass on more error, and leave fewer rows for the threads to share.


class Grouping(NamedTuple):
    """The sizes of the groups of columns that have to stay together. Types that agree in them share `Columns`."""

    block: int
    sub_block: int
    step: int

    @staticmethod
    def of(kind: TensorType) -> Grouping:
        format = kind.storage
        assert isinstance(format, BlockFormat)
        weight = format.weight
        return Grouping(format.weights, format.run(weight.scale, weight.subscale), rounded_together(weight.code))

    def order(self, importance: Floats) -> NDArray[np.int64]:
        """The most important first, since the last ones have nobody left to make up for them."""
        places, keys = np.arange(len(importance)), []
        for size in reversed(self):
            keys += [places // size, -importance.reshape(-1, size).mean(axis=1).repeat(size)]
        return np.lexsort([places, *keys])


def _root(moment: Floats, order: NDArray[np.int64]) -> Floats:
    """Cholesky's factor of `moment`, which must be positive definite, taken against this order."""
    backwards = moment.take(order[::-1], axis=0).take(order[::-1], axis=1)
    root, failed = lapack.spotrf(backwards.T, lower=0, overwrite_a=1)
    assert not failed, "a second moment is not positive definite"
    return root


def _inverse_root(moment: Floats, order: NDArray[np.int64]) -> Floats:
    """The upper triangle V for which V' V is the inverse of `moment`, taken in this order."""
    return np.ascontiguousarray(lapack.strtri(_root(moment, order), lower=0, overwrite_c=1)[0].T[::-1, ::-1])


def residual_weights(moment: Floats) -> Floats:
    """What the square of each column's rounding error costs once feedback has made up for all it can, about."""
    order = np.arange(len(moment))
    return np.square(_root(moment, order).diagonal()[::-1])


def _spread(part: Floats, first: int, step: int) -> Floats:
    """Turn rows of an inverse root, from `first` on, into the share of i's residual that j takes on.

    Those within a step take on nothing from each other. Returns the weight of each residual.
    """
    if step == 1:
        diagonal = part.diagonal(first).copy()
        part /= -diagonal[:, None]
        np.fill_diagonal(part[:, first:], 0)
        return diagonal**-2
    weights = []
    for start in range(0, len(part), step):
        own, later = np.split(part[start : start + step, first + start :], [step], axis=1)
        root = np.linalg.inv(own)
        own[:], later[:] = 0, -root @ later
        weights.append(np.square(root).sum(axis=1))
    return np.concatenate(weights)


class Columns:
    """H, factored for one grouping."""

    def __init__(self, moment: Floats, grouping: Grouping) -> None:
        self.grouping, self._order = grouping, grouping.order(moment.diagonal())
        self._inverse_root = _inverse_root(moment, self._order)
        # The kernel takes blocks from left to right, so they are moved; within them it follows an order.
        self.blocks = self._order[:: grouping.block] // grouping.block
        self.turns = (np.arange(len(moment)) // grouping.block * grouping.block + self._order % grouping.block).astype(
            np.int32
        )

    def solve(self, cross: Floats) -> Floats:
        """`cross` [rows, columns], times the inverse of H."""
        x, lower = cross.take(self._order, axis=1).T, self._inverse_root.T
        x = blas.strmm(1, lower, blas.strmm(1, lower, x, lower=1, trans_a=1, overwrite_b=1), lower=1, overwrite_b=1)
        return x.T.take(np.argsort(self._order), axis=1)

    @cached_property
    def tables(self) -> tuple[Floats, Floats]:
        """The kernel's importance and spread."""
        turn_of, width = np.argsort(self.turns), len(self.turns)
        weights, panels = np.empty(width, np.float32), np.empty((width // PANEL, width, PANEL), np.float32)
        for start in range(0, width, self.grouping.block):
            own = slice(start, start + self.grouping.block)
            part, turns = self._inverse_root[own].copy(), turn_of[own] - start
            weights[own] = _spread(part, start, self.grouping.step)[turns]
            panels[:, own] = part[turns].take(turn_of, axis=1).reshape(len(part), -1, PANEL).swapaxes(0, 1)
        return weights, panels


def quantize_rows(
    weights: Floats, kind: TensorType, columns: Columns, threads: int, outputs: Floats | None = None
) -> NDArray[np.uint8]:
    """`outputs` is G. Without it, each row is rounded by itself."""
    (rows, length), target, faults = weights.shape, jit.default_target(), np.zeros(2, np.int64)
    importance, spread = columns.tables
    assert Grouping.of(kind) == columns.grouping and length == len(importance) <= kernels.LONGEST_FED_ROW
    faults[kernels.NOT_FINITE] = not np.isfinite(weights).all()
    check_faults(faults, weights, kind)
    x = np.ascontiguousarray(weights.reshape(rows, -1, kind.block_size).take(columns.blocks, axis=1), np.float32)
    x, out = x.reshape(rows, length), np.empty((rows, len(columns.blocks), kind.block_bytes), np.uint8)
    kernel = kernels.encode_rows.address(target, kind=kind)

    def encode(part: Floats, into: NDArray[np.uint8]) -> None:
        buffers, tables = (part, into, faults), (importance, spread, columns.turns)
        arguments = [*(each.ctypes.data for each in buffers), len(part), length, *(each.ctypes.data for each in tables)]
        jit.shared_pool(threads).launch(kernel, arguments, jit.ceil_div(len(part), target.lanes))

    if outputs is None:
        encode(x, out)
    else:
        order = np.argsort(-outputs.diagonal(), kind="stable")
        strip = jit.WIDEST_VECTOR * max(rows // (_STRIPS * jit.WIDEST_VECTOR), 1)
        _spread(shares := _inverse_root(outputs, order), 0, strip)
        x = x[order]
        for start in range(0, rows, strip):
            own = slice(start, start + strip)
            x[own] += shares[:start, own].T @ x[:start]
            encode(x[own], out[own])
            x[own] -= dequantize(out[own].reshape(len(x[own]), -1), kind)  # from here on, their errors
        out = out[np.argsort(order)]
    check_faults(faults, weights, kind)
    return out.take(np.argsort(columns.blocks), axis=1).reshape(rows, -1)
