"""Weights of any type times float activations. Each sum runs over the columns in order."""

from dataclasses import dataclass

from ferrule import jit
from ferrule.backends.cpu.matmul.layout import panel_block_bytes, panel_rows
from ferrule.backends.cpu.matmul.method import Job, Method, NextPanels, Stream
from ferrule.backends.cpu.matmul.unpack import PanelBlock
from ferrule.formats.reals import load_reals
from ferrule.formats.tensor_types import TensorType
from ferrule.jit import Index, Pointer, Value, Variable, f32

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
    """One row, and plain floats as weights."""

    def multiply(self, job: Job) -> None:
        lanes, x = self.target.lanes, job.x.cast(f32) + job.first_row * job.depth
        sums = [Variable(f32(0, lanes)) for _ in range(self.columns // lanes)]
        stream = Stream(job.panel(0))
        with jit.loop(job.depth) as column:
            start = job.panel(0) + column * self.block_bytes
            stream.reach(start + self.block_bytes)
            for vector, total in enumerate(sums):
                total.value = jit.fma(load_reals(start, self.kind, vector * lanes), x[column], total.value)
        for vector, total in enumerate(sums):
            self.sums_at(job, 0, vector).store(total.value)


@dataclass(frozen=True)
class RealSweep(Method):
    """A slab of the panels is decoded once, and every tile of rows is swept past it."""

    def multiply(self, job: Job) -> None:
        lanes, size = self.target.lanes, self.kind.block_size
        slab_blocks = max(_SLAB_COLUMNS // size, 1)
        slab = jit.scratch(f32, slab_blocks * size * self.columns)
        blocks, tiles = job.depth // size, jit.ceil_div(job.rows, self.tall)
        ahead = NextPanels(self, job, steps=tiles * jit.ceil_div(blocks, slab_blocks))

        def activations(row: Index) -> Pointer:
            return job.x.cast(f32) + (job.first_row + jit.minimum(row, job.rows - 1)) * job.depth

        with jit.loop(blocks, step=slab_blocks) as first:
            count = jit.minimum(blocks - first, slab_blocks)
            with jit.loop(count) as block, jit.loop(self.panels) as panel:
                out = slab + block * (size * self.columns) + panel * (self.columns // self.panels)
                decode_block(self.kind, job.panel(panel), first + block, out, self.columns)
            with jit.loop(tiles) as tile, self.running_sums(job, tile) as sums:
                ahead.step()
                rows = [activations(tile * self.tall + row) + first * size for row in range(self.tall)]
                with jit.loop(count * size) as column:
                    weights = [(slab + column * self.columns + i).load(lanes) for i in range(0, self.columns, lanes)]
                    for row, row_sums in zip(rows, sums, strict=True):
                        for vector, total in zip(weights, row_sums, strict=True):
                            total.value = jit.fma(vector, row[column], total.value)
