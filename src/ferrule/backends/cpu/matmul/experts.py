"""Multiplying each row by the experts that it chose.

A *pair* is a row and one of its choices. Pairs are sorted by expert, and each expert's fill whole tiles, so they are
bands like those of any matmul, with the same bits. An expert that nobody chose has no band, and is not read.
"""

from typing import NamedTuple

from ferrule import jit
from ferrule.backends.cpu.elementwise import Elementwise
from ferrule.backends.cpu.matmul.kernels import Band
from ferrule.backends.cpu.matmul.layout import panel_rows
from ferrule.backends.cpu.matmul.method import Method
from ferrule.jit import Bytes, Floats, Ints, Longs, Pointer, Rest, Value, Variable, i64, u8

MOST_PLACES_A_PAIR = 3  # the sorted order has gaps, since tiles are filled
BAND_WORDS = 3  # its expert, its first place, and its number of rows


class Extent(NamedTuple):
    """Upper bounds, which hold whatever is chosen."""

    places: int
    bands: int

    @staticmethod
    def of(pairs: int, experts: int, tall: int, band_rows: int) -> "Extent":
        places = (pairs + min(experts, pairs) * (tall - 1)) // tall * tall
        assert places <= MOST_PLACES_A_PAIR * pairs
        return Extent(places, min(experts + pairs // band_rows, pairs))


@jit.kernel
def sort_pairs(
    item: Value,
    ids: Ints,
    x: Floats,
    pairs: Value,
    places: Value,
    band_count: Value,
    band_rows: Value,
    sources: Longs,
    order: Longs,
    bands: Longs,
    *,
    experts: int,
    tall: int,
    pairs_a_row: int,
    depth: int,
) -> None:
    """For each place, write its pair to `order`, and the address of its row of `x` to `sources`."""
    counts, place, band = jit.scratch(i64, experts), Variable(i64(0)), Variable(i64(0))
    with jit.loop(experts) as expert:
        counts[expert] = 0
    with jit.loop(pairs) as pair:
        counts[ids[pair].to(i64)] += 1
    with jit.loop(experts) as expert:
        count, counts[expert] = counts[expert], place.value  # from now on, the expert's next free place
        with jit.loop(count, step=band_rows) as done:
            for index, word in enumerate((expert, place.value + done, jit.minimum(count - done, band_rows))):
                bands[BAND_WORDS * band.value + index] = word
            band.value += 1
        place.value += jit.ceil_div(count, tall) * tall
    with jit.loop(band_count, start=band.value) as unused:
        bands[BAND_WORDS * unused + 2] = 0
    with jit.loop(places) as gap:
        sources[gap] = x.address
    with jit.loop(pairs) as pair:
        own = counts[ids[pair].to(i64)]
        order[own], sources[own] = pair, (x + pair // pairs_a_row * depth).address
        counts[ids[pair].to(i64)] = own + 1


@jit.kernel
def multiply(
    item: Value,
    panels: Longs,
    x: Bytes,
    order: Longs,
    bands: Longs,
    y: Floats,
    width: Value,
    depth: Value,
    item_columns: Value,
    operands: Rest,
    *,
    method: Method,
    then: Elementwise | None,
) -> None:
    """`x` is the rounded rows in their sorted order, or else the table of their addresses."""
    items_a_band = jit.ceil_div(width, item_columns)
    expert, first, rows = (bands[item // items_a_band * BAND_WORDS + index] for index in range(BAND_WORDS))
    with jit.when(rows > 0):
        own = panels + expert * jit.ceil_div(width, panel_rows(method.kind, method.target.lanes))
        direct = method.tall == 1 and not method.rounded  # such a method reads no table
        source = (Pointer.at(x.cast(i64)[first], u8), i64(0)) if direct else (x, first)
        band = Band(own, *source, rows, width, depth, depth, lambda row: order[first + row])
        band.multiply(method, item % items_a_band * item_columns, item_columns, y, then, operands)
