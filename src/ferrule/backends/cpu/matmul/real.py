"""Weights of any type times float activations. Each sum runs over the columns in order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from ferrule import jit
from ferrule.backends.cpu.matmul.layout import panel_rows
from ferrule.backends.cpu.matmul.method import Job, Method, NextPanels, Stream
from ferrule.backends.cpu.matmul.unpack import PanelBlock
from ferrule.formats.reals import load_reals
from ferrule.formats.tensor_types import TensorType
from ferrule.jit import Index, Pointer, Value, Variable, f32, i64

_SLAB_WORDS = 96  # of each row
_WORDS_A_FETCH = 32

Columns = Iterable[Iterable[Value]]  # [column, vector of rows]


def decoded_block(kind: TensorType, start: Pointer) -> Iterator[Iterable[Value]]:
    """The columns of one block of a panel, as floats."""
    lanes = jit.target().lanes
    if not kind.quantized:
        yield (load_reals(start, kind, row) for row in range(0, panel_rows(kind, lanes), lanes))
        return
    packed = PanelBlock(kind, start)
    for first in range(0, kind.block_size, 4):
        yield from ([values] for values in packed.decoded(first))


def store_columns(columns: Columns, out: Pointer, stride: int) -> None:
    for column, vectors in enumerate(columns):
        for index, vector in enumerate(vectors):
            (out + (column * stride + index * vector.lanes)).store(vector)


def add_outer_product(
    vectors: Iterable[Value],
    factors: list[Pointer],
    sums: list[list[Variable]],
    multiply_add: Callable[[Value, Value, Value], Value] = jit.fma,
) -> None:
    """To sums [factor, vector]. The shorter side stays in registers, and the other passes through one."""
    if len(factors) < len(sums[0]):
        scalars = [factor[0] for factor in factors]
        for index, vector in enumerate(vectors):
            for scalar, row in zip(scalars, sums, strict=True):
                row[index].value = multiply_add(vector, scalar, row[index].value)
        return
    held = list(vectors)
    for factor, row in zip(factors, sums, strict=True):
        for vector, total in zip(held, row, strict=True):
            total.value = multiply_add(vector, factor[0], total.value)


@dataclass(frozen=True)
class RealMethod(Method):
    """Its *unit* is the least part of a panel that can be decoded."""

    columns_a_word: ClassVar[int] = 1

    @property
    def unit_bytes(self) -> int:
        return self.block_bytes * self.columns_a_word

    def decoded(self, start: Pointer) -> Columns:
        """One unit."""
        return decoded_block(self.kind, start)

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        return jit.fma(a, b, total)

    def tile_rows(self, job: Job, tile: Index) -> list[Value]:
        """The job's last row is repeated to fill its last tile."""
        return [job.first_row + jit.minimum(job.rows - 1, tile * self.tall + row) for row in range(self.tall)]


@dataclass(frozen=True)
class RealStream(RealMethod):
    """One tile of rows: the weights are decoded in registers as they stream past."""

    def multiply(self, job: Job) -> None:
        size, words = self.kind.block_size, job.depth // self.columns_a_word
        streams = [Stream(job.panel(panel)) for panel in range(self.panels)]
        rows = [job.x.cast(f32) + row * words for row in self.tile_rows(job, 0)]
        with self.running_sums(job, 0) as sums, jit.loop(words // size) as unit:
            starts = [job.panel(panel) + unit * self.unit_bytes for panel in range(self.panels)]
            for stream, start in zip(streams, starts, strict=True):
                stream.read(start, 0, self.unit_bytes)
            for column, parts in enumerate(zip(*map(self.decoded, starts), strict=True)):
                vectors = (vector for part in parts for vector in part)
                add_outer_product(vectors, [row + unit * size + column for row in rows], sums, self.multiply_add)


@dataclass(frozen=True)
class RealSweep(RealMethod):
    """A slab of the panels is decoded once, and every tile of rows is swept past it."""

    windowed: bool
    spans: tuple[int, ...]  # how many vectors of columns the matrix's jobs have: the last may have fewer

    def multiply(self, job: Job) -> None:
        size, words = self.kind.block_size, job.depth // self.columns_a_word
        slab_units = max(_SLAB_WORDS // size, 1)
        slab = jit.scratch(f32, slab_units * size * self.columns)
        units, tiles = words // size, jit.ceil_div(job.rows, self.tall)
        ahead = NextPanels(self, job, steps=tiles * jit.ceil_div(words, _WORDS_A_FETCH))
        with jit.loop(units, step=slab_units) as first:
            count = jit.minimum(units - first, slab_units)
            with jit.loop(count) as unit, jit.loop(self.panels) as panel:
                out = slab + unit * (size * self.columns) + panel * (self.columns // self.panels)
                store_columns(self.decoded(job.panel(panel) + (first + unit) * self.unit_bytes), out, self.columns)
            for vectors in self.spans:
                with jit.when(jit.ceil_div(job.columns, self.target.lanes).equals(vectors)):
                    self._sweep(job, slab, first * size, count * size, vectors, ahead)

    def _sweep(self, job: Job, slab: Pointer, first: Value, count: Value, vectors: int, ahead: NextPanels) -> None:
        taps, first_tap, first_channel = job.depth // job.channels, first // job.channels, first % job.channels
        with jit.loop(jit.ceil_div(job.rows, self.tall)) as tile, self.running_sums(job, tile, vectors) as sums:
            rows, words = self.tile_rows(job, tile), job.depth // self.columns_a_word
            if not self.windowed:
                self._add(slab, [job.x.cast(f32) + row * words + first for row in rows], count, sums, ahead)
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
        with jit.loop(count, step=_WORDS_A_FETCH) as first:
            ahead.step()
            with jit.loop(jit.minimum(first + _WORDS_A_FETCH, count), start=first) as column:
                vectors = ((slab + column * self.columns + i * lanes).load(lanes) for i in range(len(sums[0])))
                add_outer_product(vectors, [row + column for row in rows], sums, self.multiply_add)
