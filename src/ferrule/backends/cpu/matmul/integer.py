"""Quantized weights times rounded activations, with a target's byte dot products. `rounding` has the arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from ferrule import jit
from ferrule.backends.cpu.matmul.method import Job, Method, NextPanels, Stream
from ferrule.backends.cpu.matmul.rounding import RoundedLayout, RoundedRow, Scheme, scheme_for
from ferrule.backends.cpu.matmul.unpack import PanelBlock
from ferrule.jit import CACHE_LINE, Index, Pointer, Value, Variable, f32, i16, i32

_SLAB_BYTES = 24 << 10  # of unpacked weights: half of a first-level cache


class PackedGroup:
    """One group of a panel, unpacked as it is asked for."""

    def __init__(self, scheme: Scheme, block: PanelBlock, first: int) -> None:
        self._scheme, self._block, self._first = scheme, block, first

    def _weight(self, sub_block: Index) -> int:
        assert isinstance(sub_block, int)
        return self._first + sub_block * self._scheme.sub_block

    def codes(self, sub_block: Index, quad: int) -> Value:
        return self._block.codes(self._weight(sub_block) + 4 * quad, self._scheme.bias)

    def centred_codes(self, sub_block: int, quad: int) -> Value:
        return self._block.codes(self._weight(sub_block) + 4 * quad, -self._scheme.centre)

    def subscale(self, sub_block: Index) -> Value:
        value = self._block.shared(self._block.weight.subscale, self._weight(sub_block))
        if self._scheme.in_halves:
            return value & 0xFFFF | value << 16
        return value & 0xFFFF if self._scheme.short_sums else value

    def scale(self) -> Value:
        return self._block.real(self._block.weight.scale, self._first)

    def offset(self, sub_block: Index) -> Value:
        block, weight, first = self._block, self._block.weight, self._weight(sub_block)
        assert weight.offset
        offset = -block.real(weight.offset, self._first) * block.real(weight.suboffset, first)
        if self._scheme.centre:
            return jit.fma(self.scale() * self._scheme.centre, block.real(weight.subscale, first), offset)
        return offset


class UnpackedGroup:
    """The same, kept in scratch memory: the scale, then each sub-block's codes, sub-scale and offset."""

    def __init__(self, scheme: Scheme, start: Pointer) -> None:
        self._scheme, self._start, self._lanes = scheme, start, jit.target().lanes
        self._quads = scheme.sub_block // 4

    @staticmethod
    def vectors(scheme: Scheme) -> int:
        return 1 + scheme.sub_blocks * (scheme.sub_block // 4 + scheme.subscaled + scheme.has_offset)

    def _place(self, sub_block: Index, index: int) -> Pointer:
        stride = self.vectors(self._scheme) // self._scheme.sub_blocks if self._scheme.sub_blocks > 1 else 0
        return self._start + sub_block * (stride * self._lanes) + (1 + index) * self._lanes

    def fill(self, packed: PackedGroup) -> None:
        scheme = self._scheme
        self._start.store(packed.scale().view(i32))
        for sub_block in range(scheme.sub_blocks):
            vectors = [packed.codes(sub_block, quad) for quad in range(self._quads)]
            vectors += [packed.subscale(sub_block)] if scheme.subscaled else []
            vectors += [packed.offset(sub_block).view(i32)] if scheme.has_offset else []
            for index, vector in enumerate(vectors):
                self._place(sub_block, index).store(vector)

    def codes(self, sub_block: Index, quad: int) -> Value:
        return self._place(sub_block, quad).load(self._lanes)

    def subscale(self, sub_block: Index) -> Value:
        return self._place(sub_block, self._quads).load(self._lanes)

    def scale(self) -> Value:
        return self._start.load(self._lanes).view(f32)

    def offset(self, sub_block: Index) -> Value:
        return self._place(sub_block, self._quads + self._scheme.subscaled).load(self._lanes).view(f32)


def _add_quad(scheme: Scheme, dot: Value, codes: Value, activations: Value) -> Value:
    if scheme.in_halves:  # they may wrap on the way
        return (dot.view(i16) + jit.target().byte_pairs(codes, activations, scheme.unsigned)).view(i32)
    return jit.target().add_byte_products(dot, codes, activations, scheme.unsigned)


def _add_group(
    scheme: Scheme,
    panels: Sequence[PackedGroup | UnpackedGroup],
    rows: Sequence[RoundedRow],
    sums: list[list[Variable]],
    sub_blocks: Callable[[], Iterator[Index]],
    at_each_sub_block: Callable[[Index], None],
) -> None:
    """Add one group to a tile of sums [row, panel]."""
    target = jit.target()
    cells = [(r, p) for r in range(len(rows)) for p in range(len(panels))]
    wholes = {cell: Variable(i32(0, target.lanes)) for cell in cells}
    for sub_block in sub_blocks():
        at_each_sub_block(sub_block)
        starts = [i32(row.start(sub_block)[0] if row.layout.starts else 0, target.lanes) for row in rows]
        dots = {(r, p): starts[r] for r, p in cells}
        quads = [target.broadcasts(row.values(sub_block).cast(i32), scheme.sub_block // 4) for row in rows]
        for quad in range(scheme.sub_block // 4):
            codes = [panel.codes(sub_block, quad) for panel in panels]
            for r, activations in enumerate(map(next, quads)):
                for p in range(len(panels)):
                    dots[r, p] = _add_quad(scheme, dots[r, p], codes[p], activations)
        one = i32(0x10001 if scheme.in_halves else 1, target.lanes)
        subscales = [panel.subscale(sub_block) if scheme.subscaled else one for panel in panels]
        for (r, p), whole in wholes.items():
            if scheme.short_sums:
                whole.value = target.add_short_pairs(whole.value, dots[r, p], subscales[p])
            else:
                whole.value += dots[r, p] * subscales[p]
    scales = [panel.scale() for panel in panels]
    for (r, p), whole in wholes.items():
        sums[r][p].value = jit.fma(whole.value.to(f32), scales[p] * rows[r].scale[0], sums[r][p].value)
    if scheme.has_offset:
        for sub_block in sub_blocks():
            offsets = [panel.offset(sub_block) for panel in panels]
            for r, p in cells:
                sums[r][p].value = jit.fma(offsets[p], rows[r].total(sub_block)[0], sums[r][p].value)


@dataclass(frozen=True)
class IntegerMethod(Method):
    @property
    def scheme(self) -> Scheme:
        return scheme_for(self.kind, self.target)

    @property
    def rounded(self) -> RoundedLayout:
        return self.scheme.layout(self.tall)

    def packed_groups(self, start: Pointer) -> list[PackedGroup]:
        """Those of the block at `start`."""
        block = PanelBlock(self.kind, start)
        return [PackedGroup(self.scheme, block, first) for first in range(0, self.kind.block_size, self.scheme.group)]


@dataclass(frozen=True)
class IntegerStream(IntegerMethod):
    """One tile of rows: memory sets the pace, so weights are unpacked in registers as they stream past."""

    once: bool  # see Stream

    def multiply(self, job: Job) -> None:
        stream = Stream(job.panel(0), once=self.once)

        def fetch(start: Pointer, parts: Iterator[tuple[int, int]], _: Index) -> None:
            stream.read(start, *next(parts))  # a little at each sub-block: a burst would stall the arithmetic

        with self.running_sums(job, 0) as sums, jit.loop(job.depth // self.kind.block_size) as block:
            start = job.panel(0) + block * self.block_bytes
            groups = self.packed_groups(start)
            sub_blocks = range(self.scheme.sub_blocks)
            parts = pairwise(np.linspace(0, self.block_bytes, len(groups) * len(sub_blocks) + 1, dtype=int).tolist())
            for index, group in enumerate(groups):
                record = self.rounded.record(job.x, job.first_row // self.tall, block * len(groups) + index, job.depth)
                rows = [RoundedRow(self.rounded, record, row) for row in range(self.tall)]
                _add_group(self.scheme, [group], rows, sums, sub_blocks.__iter__, partial(fetch, start, parts))


@dataclass(frozen=True)
class IntegerSweep(IntegerMethod):
    """Several rows: a slab of the panels is unpacked once, and every tile of rows is swept past it."""

    def multiply(self, job: Job) -> None:
        scheme, lanes = self.scheme, self.target.lanes
        group_words, groups_a_block = UnpackedGroup.vectors(scheme) * lanes, self.kind.block_size // scheme.group
        slab_blocks = max(_SLAB_BYTES // (4 * group_words * groups_a_block * self.panels), 1)
        slab = jit.scratch(i32, slab_blocks * groups_a_block * self.panels * group_words)
        blocks, tiles = job.depth // self.kind.block_size, jit.ceil_div(job.rows, self.tall)
        ahead = NextPanels(self, job, steps=tiles * (job.depth // scheme.sub_block))

        def unpacked(group: Index, panel: Index) -> UnpackedGroup:
            return UnpackedGroup(scheme, slab + (group * self.panels + panel) * group_words)

        def sub_blocks() -> Iterator[Index]:
            with jit.loop(scheme.sub_blocks) as sub_block:
                yield sub_block

        def fetch(record: Pointer, sub_block: Index) -> None:
            """Some of the next job's weights, and the same part of the next tile."""
            ahead.step()
            share = jit.ceil_div(self.rounded.record_bytes, scheme.sub_blocks)
            for line in range(0, share, CACHE_LINE):
                (record + tile_bytes + sub_block * share + line).prefetch()

        tile_bytes = job.depth // scheme.group * self.rounded.record_bytes
        with jit.loop(blocks, step=slab_blocks) as first:
            count = jit.minimum(blocks - first, slab_blocks)
            with jit.loop(count) as block, jit.loop(self.panels) as panel:
                for index, group in enumerate(
                    self.packed_groups(job.panel(panel) + (first + block) * self.block_bytes)
                ):
                    unpacked(block * groups_a_block + index, panel).fill(group)
            with jit.loop(tiles) as tile, self.running_sums(job, tile) as sums:
                records = self.rounded.record(
                    job.x, job.first_row // self.tall + tile, first * groups_a_block, job.depth
                )
                with jit.loop(count * groups_a_block) as nth:
                    record = records + nth * self.rounded.record_bytes
                    rows = [RoundedRow(self.rounded, record, row) for row in range(self.tall)]
                    panels = [unpacked(nth, each) for each in range(self.panels)]
                    each = sub_blocks if scheme.sub_blocks > 1 else lambda: iter([0])
                    _add_group(scheme, panels, rows, sums, each, partial(fetch, record))
