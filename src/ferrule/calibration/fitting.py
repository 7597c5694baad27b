"""Rounding each matrix so that, on the inputs that the quantized model gives it, it yields the full model's results."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ferrule.base.errors import Error
from ferrule.base.files import atomic_write
from ferrule.base.progress import Step
from ferrule.calibration.moments import Moment, Tokens, damped
from ferrule.calibration.pieces import Array, Piece, is_sum
from ferrule.calibration.sensitivity import evened, gains
from ferrule.calibration.subject import Subject, weight_of, work
from ferrule.calibration.survey import Survey
from ferrule.calibration.walk import Walk, by_input
from ferrule.formats.compensation import Columns, Floats, Grouping, quantize_rows
from ferrule.formats.decode import dequantize
from ferrule.formats.tensor_types import TensorType
from ferrule.graph import ops
from ferrule.graph.nodes import Tensor
from ferrule.graph.ops import Weight
from ferrule.layers.derived import Derived

_TOKENS_AT_ONCE = 1024
_WEIGHTS_AT_ONCE = 1 << 25
_UNDONE = 0.8  # the share of the drift that is made up for. The rest of what least squares finds is chance.
_ROUNDING_TOKENS = 8192  # rounding a matrix takes about as long as multiplying this many tokens by it


class _Statistics(NamedTuple):
    inputs: Floats  # x' x, of the quantized model's inputs
    drift: Floats | None = None  # d' x, where d is how far the full model's inputs lie from those
    of_results: bool = False  # whether d is that of the product's results instead


class Fitting:
    def __init__(self, subject: Subject, survey: Survey, types: Mapping[str, TensorType], folder: Path) -> None:
        self._subject, self._survey, self._types, self._folder = subject, survey, types, folder
        self._walk = Walk(subject, types, folder, self._quantized)
        self._users = defaultdict[Tensor, list[Tensor]](list)
        for node in subject.graph.nodes:
            for each in node.inputs:
                self._users[each].append(node)

    def path(self, name: str) -> Path:
        """Of a matrix's stored bytes."""
        return self._folder / f"{list(self._types).index(name)}.weights"

    @property
    def disk_bytes(self) -> int:
        """That the steps will take, about."""
        left = (name for name in self._types if not self.path(name).exists())
        sizes = (self._types[name].row_bytes(math.prod(weight_of(self._subject.uses[name][0]).shape)) for name in left)
        return sum(sizes) + 2 * self._walk.shelf_bytes

    def _quantized(self, weight: Weight) -> Weight:
        if not (kind := self._types.get(weight.name)):
            return weight
        return Derived(weight.name, weight.shape, lambda: np.memmap(self.path(weight.name), mode="r"), kind)

    def steps(self) -> Iterator[Step]:
        """A resumed run takes the text through the matrices that are done, and rounds the others."""
        for stage, wave in enumerate(self._walk.waves):
            yield Step(self._walk.work(stage), partial(self._walk.advance, stage))
            for group in by_input(wave):
                if not all(self.path(weight_of(node).name).exists() for node in group):
                    weights = sum(math.prod(weight_of(node).shape) for node in group)
                    cost = work(group) + weights * _ROUNDING_TOKENS // self._subject.windows.size
                    yield Step(cost, partial(self._fit, group))

    def _fit(self, group: list[Tensor]) -> None:
        weights = [weight_of(node) for node in group]
        found = [self._survey.of(weight.name) for weight in weights]
        stakes = evened(np.sum([each.stakes for each in found], axis=0))
        if isinstance(group[0].op, ops.Gather):
            each_expert = iter([_Statistics(found[0].inputs)])
        elif isinstance(group[0].op, ops.ExpertMatMul):
            each_expert = self._of_experts(group[0], stakes)
        else:
            each_expert = iter([self._of_product(group, stakes)])
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(atomic_write(self.path(weight.name))) for weight in weights]
            for expert, statistics in enumerate(each_expert):
                factored = cache(partial(Columns, statistics.inputs))
                for weight, sensitivity, file in zip(weights, found, files, strict=True):
                    columns = factored(Grouping.of(self._types[weight.name]))
                    outputs = damped(sensitivity.outputs, len(stakes)) if sensitivity.outputs.size else None
                    self._round(weight, expert, statistics, columns, outputs, file)

    def _round(
        self, weight: Weight, expert: int, found: _Statistics, columns: Columns, outputs: Floats | None, file: BinaryIO
    ) -> None:
        (count, width), kind = weight.shape[-2:], self._types[weight.name]
        stored = weight.raw().reshape(-1, count, weight.type.row_bytes(width))[expert]
        # Least squares: the change of the weights that best undoes the drift.
        change = None if found.drift is None else _UNDONE * columns.solve(found.drift)
        for start in range(0, count, step := max(_WEIGHTS_AT_ONCE // width, 1) if outputs is None else count):
            rows = dequantize(stored[start : start + step], weight.type)
            weight.release()
            if change is not None:
                rows += change[start : start + step] if found.of_results else rows @ change
            try:
                file.write(quantize_rows(rows, kind, columns, self._subject.threads, outputs).data)
            except Error as error:
                raise Error(f"Tensor {weight.name!r} cannot be written as {kind}: {error}") from None

    def _inputs(self, node: Tensor, rows: slice | Array, stakes: Floats) -> tuple[Tokens, Floats, Floats]:
        """The quantized model's, with how far the full model's lie from them, and the gain of each."""
        x = node.inputs[0]
        own, full = (shelf.rows(x, rows, x.shape[-1]) for shelf in (self._walk.changed, self._walk.original))
        sizes = np.maximum(np.vecdot(full, full), np.vecdot(own, own))
        self._subject.check_finite(sizes, weight_of(node).name)
        scales = gains(stakes, sizes)
        return Tokens.of(own, scales, self._subject.threads), full - own, scales

    def _addends(self, node: Tensor) -> list[Tensor]:
        """What this product's result is added to, such as the residual stream. It can make up for their drift too."""
        found, total = [], node
        while len(users := self._users[total]) == 1 and is_sum(users[0]):
            found += [x for x in users[0].inputs if x.shape == node.shape and self._walk.is_ready(x, node)]
            total = users[0]
        return found

    def _of_product(self, group: list[Tensor], stakes: Floats) -> _Statistics:
        node, x, walk = group[0], group[0].inputs[0], self._walk
        addends = self._addends(node) if len(group) == 1 else []
        narrows = len(group) == 1 and node.size < x.size  # then the drift is cheaper to take after the product
        product = Piece(self._subject.backend, [node], [x]) if addends or narrows else None
        inputs, crossed = Moment(x.shape[-1]), Moment((node if product else x).shape[-1], x.shape[-1])
        for start in range(0, len(stakes), _TOKENS_AT_ONCE):
            rows = slice(start, start + _TOKENS_AT_ONCE)
            tokens, drift, scales = self._inputs(node, rows, stakes[rows])
            if product:
                drift = product({x: drift}.__getitem__)[node]
                for each in addends:
                    drift += walk.original.rows(each, rows, each.size) - walk.changed.rows(each, rows, each.size)
            inputs.add(tokens)
            crossed.add(Tokens.of(drift, scales, self._subject.threads), tokens)
        return _Statistics(damped(inputs.total(), len(stakes)), crossed.total(), bool(product))

    def _of_experts(self, node: Tensor, stakes: Floats) -> Iterator[_Statistics]:
        """Each starts from a width's worth of typical tokens, so one that sees few, or none, leans on all of them."""
        (x, ids), width = node.inputs, node.inputs[0].shape[-1]
        chosen, pairs_a_row = self._walk.original.rows(ids, slice(None), 1).ravel(), ids.size * width // x.size

        def measure(pairs: Array) -> tuple[Floats, Floats]:
            inputs, crossed = Moment(width), Moment(width, width)
            for start in range(0, len(pairs), _TOKENS_AT_ONCE):
                some = pairs[start : start + _TOKENS_AT_ONCE]
                tokens, drift, scales = self._inputs(node, some // pairs_a_row, stakes[some])
                inputs.add(tokens)
                crossed.add(Tokens.of(drift, scales, self._subject.threads), tokens)
            return inputs.total(), crossed.total()

        tokens = np.arange(self._subject.windows.size)
        typical = measure(tokens * ids.size + tokens % ids.size)[0] * (width / len(tokens))
        if len(x.shape) > 1:  # the channels of one expert's hidden values have nothing to do with another's
            typical = np.diag(np.full(width, typical.diagonal().mean()))
        for expert in range(weight_of(node).shape[0]):
            inputs, drift = measure(pairs := np.flatnonzero(chosen == expert))
            yield _Statistics(damped(inputs + typical, len(pairs) + width), drift)
