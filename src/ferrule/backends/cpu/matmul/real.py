"""Weights of any type times float activations. Each sum runs over the columns in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ferrule import jit
from ferrule.backends.cpu.matmul.layout import panel_block_bytes, panel_rows
from ferrule.backends.cpu.matmul.method import Job, Method, NextPanels, Stream
from ferrule.backends.cpu.matmul.unpack import PanelBlock
from ferrule.formats.reals import load_reals
from ferrule.formats.tensor_types import TensorType
from ferrule.jit import Pointer, Value, Variable, f32, i64

_SLAB_COLUMNS = 96


def decode_block(kind: TensorType, panel: Pointer, block: Value, out: Pointer, stride: int) -> None:
    """Write one block of a panel as floats [column, row], with columns `stride` apart."""
    lanes = jit.target().lanes
    start = panel + block * panel_block_bytes(kind, lanes)
    if kind.quantized:
        packed = PanelBlock(kind, start)
        for first in range(0, kind.block_size, 4):
            for column, values in enumerate(packed.decoded(first), first):
                (out + column * stride).store(values)
    else:
        for row in range(0, panel_rows(kind, lanes), lanes):
            (out + row).store(load_reals(start, kind, row))


@dataclass(frozen=True)
class RealStream(Method):
    """One row: the weights are decoded in registers as they stream past."""

    def multiply(self, job: Job) -> None:
        lanes, size, x = self.target.lanes, self.kind.block_size, job.x.cast(f32) + job.first_row * job.depth
        sums = [Variable(f32(0, lanes)) for _ in range(self.columns // lanes)]
        streams = [Stream(job.panel(panel)) for panel in range(self.panels)]
        with jit.loop(job.depth // size) as block:
            starts = [job.panel(panel) + block * self.block_bytes for panel in range(self.panels)]
            for stream, start in zip(streams, starts, strict=True):
                stream.read(start, 0, self.block_bytes)
            for column, weights in enumerate(self._columns(starts)):
                for vector, total in zip(weights, sums, strict=True):
                    total.value = jit.fma(vector, x[block * size + column], total.value)
        for index, total in enumerate(sums):
            self.sums_at(job, 0, index).store(total.value)

    def _columns(self, starts: list[Pointer]) -> Iterator[Sequence[Value]]:
        """The vectors of each column of one block."""
        if not self.kind.quantized:
            yield [load_reals(starts[0], self.kind, row) for row in range(0, self.columns, self.target.lanes)]
            return
        blocks = [PanelBlock(self.kind, start) for start in starts]
        for first in range(0, self.kind.block_size, 4):
            yield from zip(*(block.decoded(first) for block in blocks), strict=True)


@dataclass(frozen=True)
class RealSweep(Method):
    """A slab of the panels is decoded once, and every tile of rows is swept past it."""

    windowed: bool
    spans: tuple[int, ...]  # how many vectors of columns the matrix's jobs have: the last may have fewer

    def multiply(self, job: Job) -> None:
        size = self.kind.block_size
        slab_blocks = max(_SLAB_COLUMNS // size, 1)
        slab = jit.scratch(f32, slab_blocks * size * self.columns)
        blocks, tiles = job.depth // size, jit.ceil_div(job.rows, self.tall)
        ahead = NextPanels(self, job, steps=tiles * jit.ceil_div(blocks, slab_blocks))
        with jit.loop(blocks, step=slab_blocks) as first:
            count = jit.minimum(blocks - first, slab_blocks)
            with jit.loop(count) as block, jit.loop(self.panels) as panel:
                out = slab + block * (size * self.columns) + panel * (self.columns // self.panels)
                decode_block(self.kind, job.panel(panel), first + block, out, self.columns)
            for vectors in self.spans:
                with jit.when(jit.ceil_div(job.columns, self.target.lanes).equals(vectors)):
                    self._sweep(job, slab, first * size, count * size, vectors, ahead)

    def _sweep(self, job: Job, slab: Pointer, first: Value, count: Value, vectors: int, ahead: NextPanels) -> None:
        taps, first_tap, first_channel = job.depth // job.channels, first // job.channels, first % job.channels
        with jit.loop(jit.ceil_div(job.rows, self.tall)) as tile, self.running_sums(job, tile, vectors) as sums:
            ahead.step()
            rows = [job.first_row + jit.minimum(tile * self.tall + row, job.rows - 1) for row in range(self.tall)]
            if not self.windowed:
                self._add(slab, [job.x.cast(f32) + row * job.depth + first for row in rows], count, sums)
                return
            tap, channel, done = Variable(first_tap), Variable(first_channel), Variable(i64(0))
            with jit.repeat_while(lambda: done.value < count):
                starts = [Pointer.at(job.x.cast(i64)[row * taps + tap.value], f32) + channel.value for row in rows]
                length = jit.minimum(job.channels - channel.value, count - done.value)
                self._add(slab + done.value * self.columns, starts, length, sums)
                tap.value, channel.value, done.value = tap.value + 1, 0, done.value + length

    def _add(self, slab: Pointer, rows: list[Pointer], count: Value, sums: list[list[Variable]]) -> None:
        lanes = self.target.lanes
        with jit.loop(count) as column:
            weights = [(slab + column * self.columns + i * lanes).load(lanes) for i in range(len(sums[0]))]
            for row, row_sums in zip(rows, sums, strict=True):
                for vector, total in zip(weights, row_sums, strict=True):
                    total.value = jit.fma(vector, row[column], total.value)
