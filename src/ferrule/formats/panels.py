"""How quantized weights lie in memory: in *panels* of rows, interleaved so that each lane follows one row.

One vector then holds as many dot products as it has lanes, and nothing is ever summed across lanes.

A block of a quantized panel is a row of *slots*: vectors with one word from each row. The words hold the format's own
bits and no others, rearranged from its description so that they are cheap to take apart:

- A value of each weight is cut into planes of 8, 4, 2 or 1 bits. Four neighbouring weights (a *quad*) share a plane's
  word, one in each byte, so that a shift and a mask give the bytes that a dot instruction wants.
- A float has a slot of its own.
- Other values, which several weights share, lie end to end.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from ferrule.formats.description import BlockFormat
from ferrule.formats.tensor_types import TensorType
from ferrule.formats.terms import ZERO_BIT, Bits, Indices, Real, Term


class Slot(NamedTuple):
    offset: int  # in bytes, for one row
    sources: Indices  # for each of the word's 8, 16 or 32 bits: its place in the stored block, or ZERO_BIT


class Piece(NamedTuple):
    """`width` bits at `shift` in a slot's word (in each of its bytes, for a quad) go to `place` in the value."""

    slot: int
    shift: int
    width: int
    place: int


class BlockLayout:
    def __init__(self, format: BlockFormat) -> None:
        self.slots: list[Slot] = []
        self.size = 0  # bytes a row
        self.pieces: dict[tuple[Bits, int], list[Piece]] = {}  # by the first weight of a quad, or of a shared value
        weight = format.weight
        floats = [bits for term in (weight.scale, weight.offset) if term for bits in _floats(term)]
        for leaf in weight.leaves:
            if leaf.run == 1:
                self._add_planes(leaf)
        self._add_end_to_end([leaf for leaf in weight.leaves if leaf.run > 1 and leaf not in floats])
        for leaf in floats:
            self._add_end_to_end([leaf])
        self._order_slots()

    def _add_slot(self, sources: Indices) -> None:
        self.slots.append(Slot(0, sources))

    def _order_slots(self) -> None:
        """By the first weight that needs each, so that a kernel reads its memory straight through."""
        uses = sorted((first, piece.slot) for (_, first), pieces in self.pieces.items() for piece in pieces)
        for index in dict.fromkeys(slot for _, slot in uses):
            self.slots[index] = Slot(self.size, self.slots[index].sources)
            self.size += len(self.slots[index].sources) // 8

    def _add_planes(self, leaf: Bits) -> None:
        # Ternary digits share their bytes, so a quad of bytes can come up more than once.
        quads, which = np.unique(leaf.positions.reshape(-1, 4, leaf.width), axis=0, return_inverse=True)
        order = list(dict.fromkeys(which.ravel().tolist()))
        place = 0
        for width in (plane for plane in (8, 4, 2, 1) if leaf.width & plane):
            for quad, unique in enumerate(which.ravel().tolist()):
                word, layer = divmod(order.index(unique), 8 // width)
                piece = Piece(len(self.slots) + word, layer * width, width, place)
                self.pieces.setdefault((leaf, 4 * quad), []).append(piece)
            plane = quads[order, :, place : place + width].reshape(-1, 8 // width, 4, width)  # word, layer, byte, bit
            for sources in plane.swapaxes(1, 2):
                self._add_slot(sources.ravel())
            place += width

    def _add_end_to_end(self, leaves: list[Bits]) -> None:
        values = [(leaf, first) for leaf in leaves for first in range(0, len(leaf.positions), leaf.run)]
        stream: list[int] = []
        for leaf, first in sorted(values, key=lambda value: (value[0].run, value[1])):
            word, shift = divmod(len(stream), 32)
            width = min(leaf.width, 32 - shift)
            self.pieces[leaf, first] = [Piece(len(self.slots) + word, shift, width, 0)]
            if width < leaf.width:
                self.pieces[leaf, first].append(Piece(len(self.slots) + word + 1, 0, leaf.width - width, width))
            stream += leaf.positions[first].tolist()
        for start in range(0, len(stream), 32):
            bits = stream[start : start + 32]
            size = next(size for size in (8, 16, 32) if size >= len(bits))
            self._add_slot(np.array(bits + [ZERO_BIT] * (size - len(bits))))


def _floats(term: Term) -> Iterator[Bits]:
    if isinstance(term, Real):
        yield term.bits
    for operand in term.operands:
        yield from _floats(operand)


@cache
def block_layout(kind: TensorType) -> BlockLayout:
    assert isinstance(kind.storage, BlockFormat)
    return BlockLayout(kind.storage)
