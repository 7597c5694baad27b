"""The search for a block's scales, under error feedback.

Feedback changes the weights that a scale has to serve, so least squares can only suggest scales. Each is then judged
by rounding with it, and each sub-block gets its scale only when those before it are settled.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ferrule import jit
from ferrule.formats.description import BlockFormat
from ferrule.formats.encoders.feedback import Feedback
from ferrule.formats.encoders.lanes import Vectors
from ferrule.formats.encoders.levels import Levels
from ferrule.formats.encoders.packing import Packer
from ferrule.formats.encoders.rounding import Line, SubBlock
from ferrule.formats.encoders.search import Best, Effort, Search
from ferrule.jit import Variable, f32


class FedSearch(Search):
    def __init__(self, format: BlockFormat, effort: Effort, block: SubBlock, feedback: Feedback) -> None:
        super().__init__(format, effort, block)
        self._feedback = feedback

    @contextmanager
    def _final_sub_blocks(self) -> Iterator[tuple[SubBlock, SubBlock]]:
        with self._feedback.sub_blocks(self._block, self._size) as both:
            yield both

    def _with_one_scale(self, packer: Packer) -> Line:
        reaches = jit.table(np.array(self._effort.reaches, np.float32))
        with self._final_sub_blocks() as (plain, sub):
            extremes, ideal = self._extremes(plain), self._stored(self._ideal(plain))
            best, tried = Best(*ideal), [Variable(part) for part in ideal]
            # Each guess is followed by its mended form.
            with jit.loop(2 * len(self._effort.reaches) + 2) as turn:
                line = self._stored(Line(*(part.value for part in tried)))
                fit = self._rounder.round(sub, line)
                best.offer(fit.rr, *line)
                guess = self._guess(*extremes, reaches[jit.minimum(turn // 2, len(self._effort.reaches) - 1)])
                for part, mended, guessed in zip(tried, self._mended(line, fit)[1], guess, strict=True):
                    part.value = jit.select(turn % 2 > 0, guessed, mended)
            self._rounder.round(sub, Line(*best.values), packer)
        return Line(*best.values)

    def _with_subscales(self, scales: Levels, packer: Packer) -> Line:
        block = self._ideal_lines(scales, Vectors.new(f32, self._count), Vectors.new(f32, self._count))
        with self._final_sub_blocks() as (plain, sub):
            ranks, _ = self._best_neighbours(sub, block, scales, self._nearest_ranks(self._ideal(plain), block, scales))
            self._keep(sub, block, scales, ranks, packer)
        return block
