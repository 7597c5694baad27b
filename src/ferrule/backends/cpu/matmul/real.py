"""Weights of any type times float activations. Each sum runs over the columns in order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ferrule import jit
from ferrule.backends.cpu.matmul.layout import panel_block_bytes, panel_rows
from ferrule.backends.cpu.matmul.method import Job, Method, NextPanels, Stream
from ferrule.backends.cpu.matmul.unpack import PanelBlock
from ferrule.formats.reals import load_reals
from ferrule.formats.tensor_types import TensorType
from ferrule.jit import Index, Pointer, Value, Variable, f32, i64

_SLAB_COLUMNS = 96
_COLUMNS_A_FETCH = 32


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


def _tile_rows(method: Method, job: Job, tile: Index) -> list[Value]:
    """The job's last row is repeated to fill its last tile."""
    return [job.first_row + jit.minimum(job.rows - 1, tile * method.tall + row) for row in range(method.tall)]


def _add_column(weights: Iterable[Value], factors: list[Pointer], sums: list[list[Variable]]) -> None:
    """The shorter side of the tile stays in registers, and the other passes through one."""
    if len(factors) < len(sums[0]):
        scalars = [factor[0] for factor in factors]
        for index, vector in enumerate(weights):
            for scalar, row in zip(scalars, sums, strict=True):
                row[index].value = jit.fma(vector, scalar, row[index].value)
        return
    vectors = list(weights)
    for factor, row in zip(factors, sums, strict=True):
        for vector, total in zip(vectors, row, strict=True):
            total.value = jit.fma(vector, factor[0], total.value)


@dataclass(frozen=True)
class RealStream(Method):
    """One tile of rows: the weights are decoded in registers as they stream past."""

    def multiply(self, job: Job) -> None:
        size, streams = self.kind.block_size, [Stream(job.panel(panel)) for panel in range(self.panels)]
        rows = [job.x.cast(f32) + row * job.depth for row in _tile_rows(self, job, 0)]
        with self.running_sums(job, 0) as sums, jit.loop(job.depth // size) as block:
            starts = [job.panel(panel) + block * self.block_bytes for panel in range(self.panels)]
            for stream, start in zip(streams, starts, strict=True):
                stream.read(start, 0, self.block_bytes)
            for column, weights in enumerate(self._columns(starts)):
                _add_column(weights, [row + block * size + column for row in rows], sums)

    def _columns(self, starts: list[Pointer]) -> Iterator[Iterable[Value]]:
        """The vectors of each column of one block."""
        if not self.kind.quantized:
            yield (load_reals(starts[0], self.kind, row) for row in range(0, self.columns, self.target.lanes))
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
        ahead = NextPanels(self, job, steps=tiles * jit.ceil_div(job.depth, _COLUMNS_A_FETCH))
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
            rows = _tile_rows(self, job, tile)
            if not self.windowed:
                self._add(slab, [job.x.cast(f32) + row * job.depth + first for row in rows], count, sums, ahead)
                return
            tap, channel, done = Variable(first_tap), Variable(first_channel), Variable(i64(0))
            with jit.repeat_while(lambda: done.value < count):
                starts = [Pointer.at(job.x.cast(i64)[row * taps + tap.value], f32) + channel.value for row in rows]
                length = jit.minimum(job.channels - channel.value, count - done.value)
                self._add(slab + done.value * self.columns, starts, length, sums, ahead)
                tap.value, channel.value, done.value = tap.value + 1, 0, done.value + length

    def _add(
        self, slab: Pointer, rows: list[Pointer], count: Value, sums: list[list[Variable]], ahead: NextPanels
    ) -> None:
        lanes = self.target.lanes
        with jit.loop(count, step=_COLUMNS_A_FETCH) as first:
            ahead.step()
            with jit.loop(jit.minimum(first + _COLUMNS_A_FETCH, count), start=first) as column:
                weights = ((slab + column * self.columns + i * lanes).load(lanes) for i in range(len(sums[0])))
                _add_column(weights, [row + column for row in rows], sums)
