"""Products with a few rows, where memory is the limit. An item is a panel, and its warps share the columns."""

from __future__ import annotations

from typing import NamedTuple

from ferrule.backends.cuda.kernels.ends import GROUP, End, Given, Rounded
from ferrule.backends.cuda.kernels.matrix import Matrix
from ferrule.backends.cuda.kernels.unpack import PANEL_ROWS, PanelBlock
from ferrule.backends.cuda.language import Index, Value, Variable, below, f32, i32, indices, loop, tl, u32, zeros
from ferrule.backends.cuda.primitives import dot_bytes, load_four


class Sets(NamedTuple):
    """Each panel has an item for each set of rows. A set of an expert is one row."""

    number: int
    rows: int
    experts: Given = None
    sharing: int = 1  # how many rows of the result come from one of x

    def of(self, item: Value, matrix: Matrix) -> tuple[Value, Value, Index]:
        """The first row of the result, its first column, and the row where the set's matrix starts."""
        row = item % self.number * self.rows
        first = (self.experts + row).load() * matrix.expert_rows if self.experts else 0
        return row, item // self.number * PANEL_ROWS, first


def rounded_matvec(item: Value, end: End, matrix: Matrix, x: Rounded, sets: Sets, warps: int) -> None:
    """Every block of values has one for each thread, so nothing passes between threads before the last sum."""
    (row, column, first_row), thread = sets.of(item, matrix), indices(warps * PANEL_ROWS)
    totals = [Variable(zeros(warps * PANEL_ROWS)) for _ in range(sets.rows)]
    with loop(matrix.units, step=warps) as start:
        wanted = start + (thread >> 5)
        unit = tl.minimum(wanted, matrix.units - 1)
        blocks = matrix.blocks(first_row + column + (thread & PANEL_ROWS - 1), unit, direct=True)
        group = (row // sets.sharing * matrix.depth + unit * matrix.unit) >> 5
        codes, terms = x.codes.pointer(u32) + group * (GROUP // 4), x.terms.pointer(u32) + group * 4
        sums = [total.value for total in totals]
        for first, block in blocks:
            for inner in range(0, matrix.kind.block_size, GROUP):
                for index in range(sets.rows):
                    own = (index * matrix.depth + first + inner) // GROUP
                    sums[index] = _add_group(sums[index], block, inner, codes + own * (GROUP // 4), terms + own * 4)
        for total, value in zip(totals, sums, strict=True):
            total.value = tl.where(wanted < matrix.units, value, total.value)
    columns = column + indices(PANEL_ROWS)
    for index, total in enumerate(totals):
        end.put(total.value.in_groups(PANEL_ROWS).sum(), row + index, columns, columns < matrix.outputs)


def _add_group(total: Value, block: PanelBlock, first: int, codes: Value, terms: Value) -> Value:
    words, run = load_four(codes) + load_four(codes + 4), min(block.run, GROUP)
    x_scale, *x_sums = (each.view(f32) for each in load_four(terms))
    for start in range(0, GROUP, run):
        quads, product = [block.codes(first + at) for at in range(start, start + run, 4)], tl.full((1,), 0, i32)
        for quad, word in zip(quads, words[start // 4 :], strict=False):
            product = dot_bytes(quad.word, word, product)
        x_sum, part = x_sums[0 if run == GROUP else 1 + start // run], product.to(f32) * x_scale
        total += block.scale(first + start) * (part - x_sum * float(quads[0].bias) if quads[0].bias else part)
        if offset := block.offset(first + start):
            total -= offset * x_sum
    return total


def real_matvec(item: Value, end: End, matrix: Matrix, x: Given, sets: Sets, width: int) -> None:
    (row, column, first_row), total = sets.of(item, matrix), Variable(zeros(PANEL_ROWS, width))
    outputs = column + indices(PANEL_ROWS)
    with loop(matrix.depth, step=width) as start:
        columns = start + indices(width)
        mask = below(columns[None, :], matrix.depth, width)
        weights = matrix.reals(first_row + tl.minimum(outputs, matrix.outputs - 1), columns, mask)
        total.value += weights * (x + row // sets.sharing * matrix.depth + columns[None, :]).load(mask)
    end.put(total.value.sum(1), row, outputs, outputs < matrix.outputs)
